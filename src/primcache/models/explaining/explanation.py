"""explain: what `optimize` or the compile backend took and left."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from primcache.core import library
from primcache.core.dtypes import FLOATS
from primcache.models import hugging_face, modules, recognition
from primcache.models.explaining import text
from primcache.models.explaining.compiled import Compilation
from primcache.models.explaining.text import LayerReport
from primcache.models.frozen import contents_of
from primcache.models.layers.folding import stored_weight
from primcache.models.layers.opaque import autocast_dtype
from primcache.models.layers.transformer import leaves_its_parts
from primcache.models.modules import Optimized
from primcache.models.recognition import walk
from primcache.models.weights import registry, watching
from primcache.pytorch import compat
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.tensors import dtype_of

_NOT_OPTIMISED = "excluded, or not optimised"
_NOTHING_FASTER = "primcache has nothing faster for this kind"
_NO_LIBRARY = "no usable oneDNN was found"
_FAST_PATH = "torch's fused fast path never calls it in eval mode without gradients"
_REMEDIES = {
    _NOT_OPTIMISED: "Check exclude=.",
    _FAST_PATH: "Call torch.backends.mha.set_fastpath_enabled(False).",
}


class Explanation(str):
    """The text, which also has a row for each layer as `layers`."""

    layers: tuple[LayerReport, ...] = ()


def explain(model: nn.Module) -> Explanation:
    """The model's layers by kind: taken or left, why, their precision and the bytes packed.

    For a compiled model, this tells of the graphs that ran last: what they fused, what stayed
    with torch, and where they broke.
    """
    layers = _layers(model)
    compilation = Compilation({name: module for name, module, _ in walk(model)})
    reports = {module: _report(module, *place, compilation) for module, place in layers.items()}
    taken = sum(it.taken for it in reports.values())
    packed = registry.packed_bytes(model.parameters())
    heading = f"{taken} taken, {len(reports) - taken} left, {packed:,} bytes packed"
    rows = text.table((it, _dtype_name(it, module)) for module, it in reports.items())
    compiled = *text.graphs(compilation), *text.uncaptured(compilation)
    explanation = Explanation("\n".join([heading, *rows, *compiled]))
    explanation.layers = tuple(reports.values())
    return explanation


def warn_if_nothing_is_taken(model: nn.Module) -> None:
    """Warns the caller of `optimize`, with the commonest reason and its remedy."""
    reasons: Counter[str] = Counter()
    for module, (_, parent) in _layers(model).items():
        if not (reason := _why_left(module, parent)):
            return
        reasons[reason] += 1
    order = sorted(
        reasons, key=lambda it: (it not in _REMEDIES, it == _NOTHING_FASTER, -reasons[it])
    )
    reason = order[0]
    if reason == _NOTHING_FASTER:
        reason = "none is of a kind that it takes"
    remedy = "Try compile=True, which takes function calls too."
    if reason.startswith(("its weight is on", "no kernel computes")):
        remedy = "Move the model to the CPU, in float32, bfloat16 or float16."
    warnings.warn(
        f"primcache.optimize took no layer of this {type(model).__name__}: {reason}. "
        f"{_REMEDIES.get(reason, remedy)} primcache.explain(model) has each layer's reason.",
        stacklevel=3,
    )


def _layers(model: nn.Module) -> dict[nn.Module, tuple[str, nn.Module | None]]:
    """Each with its first name and its parent there."""
    layers: dict[nn.Module, tuple[str, nn.Module | None]] = {}
    for name, module, parent in walk(model):
        if not _is_container(module):
            own = ".".join(part for part in name.split(".") if part != compat.COMPILED_CHILD)
            layers.setdefault(module, (own or "(model)", parent))
    return layers


def _report(
    module: nn.Module, name: str, parent: nn.Module | None, compilation: Compilation
) -> LayerReport:
    kind, fate = type(module).__name__, compilation.fates.get(module)
    why_left = _why_left_now(module, parent, compilation)
    notes = [why_left or (fate.note if fate else "")]
    has_weight = recognition.storage_of(module) and hasattr(module, "weight")
    weight = stored_weight(module)[0] if has_weight else None
    if not isinstance(weight, torch.Tensor):
        # The backend packs the weight of any class that calls a product on it.
        nbytes = registry.packed_bytes(module.parameters(False)) if fate and fate.dtype else 0
        return LayerReport(name, kind, not why_left, notes[0], None, nbytes)
    packed = registry.packed_forms([weight])
    nbytes = sum(it.nbytes for it in packed)
    asked = getattr(module, "_primcache_precision", None)
    precision = next((each.precision for each in packed if each.precision), asked)
    if precision == "int8" and weight.dim() > 2:
        precision = None
        notes.append("convolutions keep their dtype under int8")
    if why_left:
        precision = precision if packed else None
    elif contents_of(weight):
        notes.append("frozen")
    elif why_unwatched := watching.watch(weight):
        precision = None
        # A weight that another module needs stays plain in a frozen model too.
        can_freeze = type(weight) is nn.Parameter and not getattr(module, "_primcache_is_frozen", 0)
        remedy = "; freeze=True is the fast way" if can_freeze else ""
        notes.append(f"read afresh: {why_unwatched}{remedy}")
    elif not nbytes and not fate:
        notes.append("packs at its first use without gradients")
    if not (why_left or precision):
        precision, note = _under_autocast(weight.dtype, packed, fate and fate.dtype)
        notes.append(note)
    if modules.role_of(module):
        notes.append("skips padding")
    return LayerReport(name, kind, not why_left, "; ".join(filter(None, notes)), precision, nbytes)


def _why_left_now(
    module: nn.Module, parent: nn.Module | None, compilation: Compilation
) -> str | None:
    """A compiled graph runs in the place of whatever `optimize` did to its modules."""
    if fate := compilation.fates.get(module):
        reason = None if fate.taken else fate.note
    elif module in compilation.wrapped and not compilation.graphs and not _stays_taken(module):
        reason = "no graph of the primcache backend has run it"
    else:
        reason = _why_left(module, parent)
        is_compiled = module in compilation.wrapped or not (
            compilation.wrapped or compilation.has_blocks
        )
        if reason and compilation.graphs and is_compiled:
            reason = "in no compiled graph"
    return reason or (None if library.loaded() else _NO_LIBRARY)


def _stays_taken(module: nn.Module) -> bool:
    """Under any backend."""
    return isinstance(module, Optimized) and bool(
        module._primcache_precision or module._primcache_is_frozen
    )


def _under_autocast(
    own: torch.dtype, packed: set[PackedWeight], traced: torch.dtype | None
) -> tuple[str | None, str]:
    """Autocast's dtype for a product, now or as it has run, and a note of it."""
    held = [dtype for each in packed for dtype in each._held_dtypes()]
    others = sorted({dtype_of(dtype).name for dtype in held if dtype != own})
    used = traced or autocast_dtype() or (held[0] if len(set(held)) == 1 else own)
    if used != own:
        return dtype_of(used).name, "under autocast"
    return None, f"also packed for autocast in {' and '.join(others)}" if others else ""


def _dtype_name(report: LayerReport, module: Any) -> str:
    if not (report.taken or report.nbytes) or not recognition.storage_of(module):
        return ""
    return report.precision or dtype_of(module.weight.dtype).name


def _is_container(module: nn.Module) -> bool:
    if recognition.is_known(module) or recognition.namesake(module):
        return False  # a quantised layer keeps its weight in a child
    holds_weights = next(module.parameters(recurse=False), None) is not None
    return next(module.children(), None) is not None and not holds_weights


def _why_left(module: nn.Module, parent: nn.Module | None) -> str | None:
    if name := recognition.namesake(module):
        return f"its class, {name}, only shares its name with one that primcache knows"
    if not recognition.is_known(module):
        return _NOTHING_FASTER
    if reason := recognition.obstacle(module, parent):
        return reason
    if recognition.is_attention(module):
        if reason := hugging_face.why_unused(module):
            return reason
    elif not isinstance(module, Optimized):
        return _NOT_OPTIMISED
    if isinstance(module, nn.MultiheadAttention) and leaves_its_parts(module):
        return "its out_proj is excluded"
    for layer in (module, parent):
        if isinstance(layer, nn.TransformerEncoderLayer) and _takes_fast_path(layer):
            return _FAST_PATH
    for weight in module.parameters(recurse=False):
        if not weight.is_cpu:
            return f"its weight is on {weight.device}"
        if dtype_of(weight.dtype) not in FLOATS:
            return f"no kernel computes in {weight.dtype}"
    return None


def _takes_fast_path(layer: nn.TransformerEncoderLayer) -> bool:
    """Whether torch's own fast path runs, by the conditions that don't depend on the input."""
    attention = layer.self_attn
    return bool(
        leaves_its_parts(layer)
        and torch.backends.mha.get_fastpath_enabled()
        and not layer.training
        and attention.batch_first
        and attention.in_proj_bias is not None
        and compat.has_one_width(attention)
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(map(compat.has_forward_hooks, layer.modules()))
    )
