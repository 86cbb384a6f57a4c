"""Layer norms, RMS norms and group norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from primcache.core import settings
from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.layers import rms_styles
from primcache.models.layers.layer import Forward, Layer, layer_of
from primcache.ops.group_norm import GROUP_NORM, group_norm
from primcache.ops.normalization import LAYER_NORM, MODEL_RMS_NORM, RMS_NORM, layer_norm, rms_norm
from primcache.pytorch.dispatch import call
from primcache.pytorch.fallback import needs_gradient

_TORCH = "torch.nn.modules.normalization"


def _forward(module: Any, input: Tensor) -> Tensor:
    return layer_norm(input, module.normalized_shape, module.weight, module.bias, module.eps)


def _lower(node: Node) -> None:
    if node.target is F.layer_norm:
        names = "input", "normalized_shape", "weight", "bias", "eps"
        if bound := nodes.bind(node, *names[:2], weight=None, bias=None, eps=1e-5):
            nodes.replace(node, layer_norm, *(bound[name] for name in names))


def _call(_: None, input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Call:
    return LAYER_NORM, (input, weight, bias), (tuple(shape), eps)


def _lower_group_norm(node: Node) -> None:
    if node.target is F.group_norm and nodes.is_inferred(node):
        names = "input", "weight", "bias", "num_groups", "eps"
        if bound := nodes.bind(node, "input", "num_groups", weight=None, bias=None, eps=1e-5):
            nodes.replace(node, _GROUP.function, *(bound[name] for name in names))


def _lower_rms_norm(node: Node) -> None:
    if nodes.calls(node, "rms_norm") and nodes.is_inferred(node):
        bound = nodes.bind(node, "input", "normalized_shape", weight=None, eps=None)
        if bound and isinstance(shape := bound["normalized_shape"], list | tuple):
            arguments = bound["input"], bound["weight"], tuple(shape), bound["eps"]
            nodes.replace(node, _RMS.function, *arguments)


def _by_our_kernel(forward: Forward) -> Forward:
    """oneDNN has no kernel for it, so on oneDNN's route each call would only fall back."""

    def choose(module: Any, input: Tensor) -> Tensor:
        is_off = settings.current().keeps_to_onednn
        return (module._primcache_original.forward if is_off else forward)(module, input)

    return choose


@_by_our_kernel
def _group_forward(module: Any, input: Tensor) -> Tensor:
    return group_norm(input, module.num_groups, module.weight, module.bias, module.eps)


@_by_our_kernel
def _rms_forward(module: Any, input: Tensor) -> Tensor:
    return rms_norm(input, module.normalized_shape, module.weight, module.eps)


@_by_our_kernel
def _spelled_out_forward(module: Any, input: Tensor) -> Tensor:
    """The class's own arithmetic serves gradients, and operands that it wasn't checked on."""
    original, weight = module._primcache_original, module.weight
    spelling = rms_styles.spelling_of(original)
    if spelling and type(weight) in (Tensor, nn.Parameter) and not needs_gradient((input, weight)):
        style = spelling.styles.get((input.dtype, weight.dtype))
        eps = getattr(module, spelling.epsilon)
        if style and type(eps) is float and weight.dim() == 1 and weight.shape == input.shape[-1:]:
            return call(MODEL_RMS_NORM, (input, weight), (eps, style))
    return original.forward(module, input)


_GROUP = layer_of(
    GROUP_NORM,
    modules={f"{_TORCH}.GroupNorm": _group_forward},
    lower=_lower_group_norm,
    is_own=True,
)
_RMS = layer_of(
    RMS_NORM, modules={f"{_TORCH}.RMSNorm": _rms_forward}, lower=_lower_rms_norm, is_own=True
)
LAYERS = (
    Layer(layer_norm, {f"{_TORCH}.LayerNorm": _forward}, _lower, _call),
    _GROUP,
    _RMS,
    Layer(
        _spelled_out_forward,
        {"a spelled-out RMS norm": _spelled_out_forward},
        is_intact=lambda module: not rms_styles.has_own_helper(module),
        recognises=lambda cls: rms_styles.spelling_of(cls) is not None,
    ),
)
