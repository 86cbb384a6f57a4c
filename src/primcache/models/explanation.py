"""explain: what `optimize` took and left."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from primcache.core import library
from primcache.core.dtypes import FLOATS
from primcache.models import hugging_face, modules, registry
from primcache.models.frozen import contents_of
from primcache.models.modules import Optimized
from primcache.models.optimization import walk
from primcache.pytorch import compat
from primcache.pytorch.packing import Precision
from primcache.pytorch.tensors import dtype_of


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    taken: bool
    reason: str
    """Why it was left, or what there is to know about a layer that was taken."""
    precision: Precision | None
    """Of its products; None for its weight's own dtype."""
    nbytes: int
    """Of its weight in kernels' formats, so far."""


class Explanation(str):
    """The text, which also has its rows as `layers`."""

    layers: tuple[LayerReport, ...] = ()


def explain(model: nn.Module) -> Explanation:
    """A table of the model's layers: taken or left, why, their precision and the bytes packed."""
    reports = {}
    for name, module, parent in walk(model):
        if module not in reports and not _is_container(module):
            reports[module] = _report(name or "(model)", module, parent)
    rows = [
        (it.name, it.kind, "taken" if it.taken else "left", _dtype_name(it, module), _note(it))
        for module, it in reports.items()
    ]
    taken, packed = (
        sum(it.taken for it in reports.values()),
        registry.packed_bytes(model.parameters()),
    )
    widths = [max(len(row[column]) for row in rows) for column in range(4)] + [0]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    heading = f"{taken} taken, {len(rows) - taken} left, {packed:,} bytes packed"
    text = Explanation("\n".join([heading, *lines]))
    text.layers = tuple(reports.values())
    return text


def _report(name: str, module: nn.Module, parent: nn.Module | None) -> LayerReport:
    kind, why_left = type(module).__name__, _why_left(module, parent)
    weight: Any = getattr(module, "weight", None) if modules.storage_of(module) else None
    if weight is None:
        return LayerReport(name, kind, not why_left, why_left or "", None, 0)
    asked = getattr(module, "_primcache_precision", None)
    packed = registry.packed_forms([weight])
    nbytes = sum(each.nbytes for each in packed)
    precision = next((each.precision for each in packed if each.precision), asked)
    notes = [why_left] if why_left else []
    if precision == "int8" and weight.dim() > 2:
        precision = None
        notes.append("convolutions keep their dtype under int8")
    if why_left:
        precision = precision if packed else None
    elif contents_of(weight):
        notes.append("frozen")
    elif type(weight) is not nn.Parameter or weight.is_inference():
        precision = None
        notes.append("read afresh: its weight has no version counter or is no plain parameter")
    elif not nbytes:
        notes.append("packs at its first use without gradients")
    if modules.role_of(module):
        notes.append("skips padding")
    return LayerReport(name, kind, not why_left, "; ".join(notes), precision, nbytes)


def _dtype_name(report: LayerReport, module: Any) -> str:
    if not (report.taken or report.nbytes) or not modules.storage_of(module):
        return ""
    return report.precision or dtype_of(module.weight.dtype).name


def _note(report: LayerReport) -> str:
    packed = f"{report.nbytes:,} bytes packed" if report.nbytes else ""
    return "; ".join(filter(None, (packed, report.reason)))


def _is_container(module: nn.Module) -> bool:
    if modules.is_known(module) or modules.namesake(module):
        return False  # a quantised layer keeps its weight in a child
    holds_weights = next(module.parameters(recurse=False), None) is not None
    return next(module.children(), None) is not None and not holds_weights


def _why_left(module: nn.Module, parent: nn.Module | None) -> str | None:
    if name := modules.namesake(module):
        return f"its class, {name}, only shares its name with one that primcache knows"
    if not modules.is_known(module):
        return "primcache has nothing faster for this kind"
    if reason := modules.obstacle(module, parent):
        return reason
    if modules.is_attention(module):
        if reason := hugging_face.why_unused(module):
            return reason
    elif not isinstance(module, Optimized):
        return "excluded, or not optimised"
    if isinstance(parent, nn.TransformerEncoderLayer) and _takes_fast_path(parent):
        return "torch's fused fast path never calls it in eval mode without gradients"
    for weight in module.parameters(recurse=False):
        if not weight.is_cpu:
            return f"its weight is on {weight.device}"
        if dtype_of(weight.dtype) not in FLOATS:
            return f"no kernel computes in {weight.dtype}"
    return None if library.loaded() else "no usable oneDNN was found"


def _takes_fast_path(layer: nn.TransformerEncoderLayer) -> bool:
    """The conditions of ``TransformerEncoderLayer.forward`` that don't depend on the input."""
    attention = layer.self_attn
    return bool(
        torch.backends.mha.get_fastpath_enabled()
        and not layer.training
        and attention.batch_first
        and attention.in_proj_bias is not None
        and compat.has_one_width(attention)
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        and layer.norm1.eps == layer.norm2.eps
        and not any(map(compat.has_forward_hooks, layer.modules()))
    )
