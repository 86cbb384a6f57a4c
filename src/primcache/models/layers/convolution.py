"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.layers import folding
from primcache.models.layers.layer import Derived, Layer, method_defined_as
from primcache.models.layers.opaque import autocast_dtype, layer_operator, with_precision
from primcache.models.weights import registry
from primcache.models.weights.registry import Source
from primcache.ops.convolution import OPERATORS, attributes_of
from primcache.pytorch import compat

_BY_WEIGHT_RANK = dict(enumerate(OPERATORS, start=3))


def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[Any], **options: Any
) -> Tensor:
    """`folding.product`; `geometry` is stride, padding, dilation and groups."""
    op, attributes = _BY_WEIGHT_RANK[weight.dim()], attributes_of(*geometry)
    return folding.product(op, input, weight, bias, attributes, **_without_int8(options))


def _without_int8(options: dict[str, Any]) -> dict[str, Any]:
    """A filter doesn't take it up, and one entry for both precisions spares a second copy."""
    return {**options, "precision": None} if options.get("precision") == "int8" else options


def _source(_: object, weight: Any, bias: Any, __: object, **options: Any) -> Source:
    return folding.source_of(weight, bias, **_without_int8(options))


def _call(
    derived: Derived, input: Any, _: object, bias: Any, geometry: Sequence[Any], **options: Any
) -> Call:
    op = _BY_WEIGHT_RANK[len(derived[0].values.shape)]
    attributes = *attributes_of(*geometry), options.get("activation")
    return op, folding.operands_of(derived, input, bias, options), attributes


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


def _padded(module: Any, input: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    """The input, and the geometry that is left."""
    padding = module.padding
    if module.padding_mode != "zeros":
        input, padding = F.pad(input, compat.padding_amounts(module), mode=module.padding_mode), 0
    return input, (module.stride, padding, module.dilation, module.groups)


def _forward(module: Any, input: Tensor) -> Tensor:
    (input, geometry), (weight, folds) = _padded(module, input), folding.stored_weight(module)
    precision = module._primcache_precision
    return convolution(input, weight, module.bias, geometry, precision=precision, **folds)


def _traced(module: Any, input: Tensor) -> Tensor:
    input, (stride, padding, *rest) = _padded(module, input)
    # Dynamo would guard on each helper of `attributes_of`.
    paddings = ((0,), padding) if isinstance(padding, str) else (padding or (0,), None)
    options = *paddings, *rest, module._primcache_precision, autocast_dtype()
    return _OPAQUE(input, module.weight, module.bias, stride, *options)


def _is_intact(module: Any) -> bool:
    return method_defined_as(compat.convolving_method(module), module) in _CONV_FORWARDS


def _lower(node: Node) -> None:
    if node.target is _OPAQUE:
        given: Any = node.args
        input, weight, bias, *attributes, precision, _ = given
        _replace(node, input, weight, bias, _geometry(*attributes), with_precision(precision))
    elif nodes.calls(node, "conv1d", "conv2d", "conv3d"):
        geometry = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        if bound := nodes.bind(node, "input", "weight", bias=None, **geometry):
            operands = bound["input"], bound["weight"], bound["bias"]
            _replace(node, *operands, tuple(bound[name] for name in geometry), {})


def _replace(node: Node, input: Node, weight: Node, bias: Any, geometry: Any, options: Any) -> None:
    *parameters, folds = folding.unspelled(node, weight, bias)
    nodes.replace(node, convolution, input, *parameters, geometry, **folds, **options)
    nodes.erase_unused(*(it for it in (weight, bias) if it not in parameters))


_MODULES = {f"torch.nn.modules.conv.Conv{rank}d": _forward for rank in (1, 2, 3)}
_CONV_FORWARDS = {f"{name}._conv_forward" for name in _MODULES}
_STORAGE = dict.fromkeys(_MODULES, registry.AS_STORED)
_TRACED = dict.fromkeys(_MODULES, _traced)
LAYERS = (Layer(convolution, _MODULES, _lower, _call, _source, _is_intact, _STORAGE, _TRACED),)
