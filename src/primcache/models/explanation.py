"""explain: what `optimize` took and left."""

from __future__ import annotations

import torch
from torch import nn

from primcache.core import library
from primcache.models import modules, registry
from primcache.models.modules import Optimized
from primcache.models.optimization import walk
from primcache.pytorch import compat
from primcache.pytorch.tensors import dtype_of


def explain(model: nn.Module) -> str:
    """A table of the model's layers: taken or left, why, and the bytes packed so far."""
    rows = []
    seen = set()
    for name, module, parent in walk(model):
        if module in seen or _is_container(module):
            continue
        seen.add(module)
        reason = _why_left(module, parent)
        verdict = ("left", reason) if reason else ("taken", _weight_note(module))
        rows.append((name or "(model)", type(module).__name__, *verdict))
    taken = sum(row[2] == "taken" for row in rows)
    packed = registry.packed_bytes(model.parameters())
    widths = [max(len(row[column]) for row in rows) for column in range(3)] + [0]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([f"{taken} taken, {len(rows) - taken} left, {packed:,} bytes packed", *lines])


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
    if not isinstance(module, Optimized):
        return "excluded, or not optimised"
    if isinstance(parent, nn.TransformerEncoderLayer) and _takes_fast_path(parent):
        return "torch's fused fast path never calls it in eval mode without gradients"
    for weight in module.parameters(recurse=False):
        if not weight.is_cpu:
            return f"its weight is on {weight.device}"
        if not library.runs(dtype_of(weight.dtype)):
            return f"oneDNN has no {weight.dtype} here"
    return None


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


def _weight_note(module: nn.Module) -> str:
    weight = getattr(module, "weight", None)
    if weight is None or isinstance(module, nn.LayerNorm):
        return ""
    if type(weight) is not nn.Parameter or weight.is_inference():
        return "read afresh: its weight has no version counter or is no plain parameter"
    packed = registry.packed_bytes([weight])
    return f"{packed:,} bytes packed" if packed else "packs at its first use without gradients"
