"""Convolutions, with any batch norm after them folded in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from primcache.core.operator import Call
from primcache.models import registry
from primcache.models.graph import nodes
from primcache.models.layers.layer import Derived, Layer, method_defined_as, reads_afresh
from primcache.models.layers.opaque import autocast_dtype, layer_operator
from primcache.models.registry import Derivation, Source
from primcache.ops import fusion
from primcache.ops.convolution import OPERATORS, attributes_of
from primcache.pytorch import compat
from primcache.pytorch.packing import Precision

_BY_WEIGHT_RANK = dict(enumerate(OPERATORS, start=3))


def _norm_factor(weight: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    factor = (variance.double() + eps).rsqrt()
    return factor if weight is None else factor * weight


def _folded_weight(weight: Tensor, _: Any, scale: Tensor | None, __: Any, *rest: Any) -> Tensor:
    _, variance, eps = rest
    factor = _norm_factor(scale, variance, eps).float()
    return (weight * factor.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)


def _folded_bias(
    weight: Tensor, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None, *rest: Any
) -> Tensor:
    mean, variance, eps = rest
    centred = -mean.double() if bias is None else bias.double() - mean
    folded: Tensor = centred * _norm_factor(scale, variance, eps)
    folded = folded if shift is None else folded + shift
    return folded.to(weight.dtype)


_FOLDED = Derivation(_folded_weight, _folded_bias)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    *,
    norm: Sequence[Any] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    precision: Precision | None = None,
) -> Tensor:
    """``activation(norm(conv(input)) + residual)``.

    `geometry` is stride, padding, dilation and groups. `norm` is an inference batch norm's mean,
    variance, weight, bias and eps.
    """
    entry = None
    if not reads_afresh(weight, input, bias, residual, *norm or ()):
        entry = registry.current(
            *_source(input, weight, bias, geometry, norm=norm, precision=precision)
        )
    if norm is not None and entry is None:
        mean, variance, scale, shift, eps = norm
        product = convolution(input, weight, bias, geometry, precision=precision)
        normed = F.batch_norm(product, mean, variance, scale, shift, False, 0.0, eps)
        return fusion.finish(normed, residual, activation)
    operands = (
        (input, entry.weight, entry.bias if norm else bias) if entry else (input, weight, bias)
    )
    op = _BY_WEIGHT_RANK[weight.dim()]
    return fusion.call_fused(op, operands, attributes_of(*geometry), activation, residual)


def _source(
    _: object, weight: Tensor, bias: Any, *__: object, norm: Any = None, **options: Any
) -> Source:
    # A filter doesn't take up int8, and one entry for both precisions spares a second copy.
    precision = None if options.get("precision") == "int8" else options.get("precision")
    if norm is None:
        return Source(registry.AS_STORED, (weight,), precision=precision)
    mean, variance, scale, shift, eps = norm
    return Source(_FOLDED, (weight, bias, scale, shift), (mean, variance), (eps,), precision)


def _call(
    derived: Derived, input: Any, _: object, bias: Any, geometry: Sequence[Any], **options: Any
) -> Call:
    weight, folded_bias = derived
    operands = input, weight, folded_bias if options.get("norm") else bias, options.get("residual")
    attributes = *attributes_of(*geometry), options.get("activation")
    return _BY_WEIGHT_RANK[len(weight.values.shape)], operands, attributes


def _geometry(stride: Any, padding: Any, named_padding: str | None, *rest: Any) -> tuple[Any, ...]:
    """The inverse of `attributes_of`."""
    return stride, named_padding or padding, *rest


_OPAQUE = layer_operator(
    "packed_convolution",
    "SymInt[] stride, SymInt[] padding, str? named_padding, SymInt[] dilation, SymInt groups",
    lambda input, weight, bias, *rest: convolution(
        input, weight, bias, _geometry(*rest[:-1]), precision=rest[-1]
    ),
    lambda *values: _BY_WEIGHT_RANK[values[1].dim()].reference(
        *values[:3], None, *values[3:], None
    ),
)


def _forward(module: Any, input: Tensor) -> Tensor:
    padding = module.padding
    if module.padding_mode != "zeros":
        input, padding = F.pad(input, compat.padding_amounts(module), mode=module.padding_mode), 0
    geometry = module.stride, padding, module.dilation, module.groups
    operands, precision = (input, module.weight, module.bias), module._primcache_precision
    if is_dynamo_compiling():
        return _OPAQUE(*operands, *attributes_of(*geometry), precision, autocast_dtype())
    return convolution(*operands, geometry, precision=precision)


def _is_intact(module: Any) -> bool:
    return method_defined_as(compat.convolving_method(module), module) in _CONV_FORWARDS


def _lower(node: Node) -> None:
    if node.target is _OPAQUE:
        given: Any = node.args
        nodes.replace(node, convolution, *given[:3], _geometry(*given[3:-2]), precision=given[-2])
        return
    if not nodes.calls(node, "conv1d", "conv2d", "conv3d"):
        return
    geometry = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    if bound := nodes.bind(node, "input", "weight", bias=None, **geometry):
        operands = bound["input"], bound["weight"], bound["bias"]
        nodes.replace(node, convolution, *operands, tuple(bound[name] for name in geometry))


_MODULES = {f"torch.nn.modules.conv.Conv{rank}d": _forward for rank in (1, 2, 3)}
_CONV_FORWARDS = {f"{name}._conv_forward" for name in _MODULES}
_STORAGE = dict.fromkeys(_MODULES, registry.AS_STORED)
LAYERS = (Layer(convolution, _MODULES, _lower, _call, _source, _is_intact, _STORAGE),)
