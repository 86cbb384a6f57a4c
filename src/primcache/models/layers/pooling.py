"""Pooling, interpolation, and the mean over an image's positions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from primcache.core.operator import Call, Operator
from primcache.models.graph import nodes
from primcache.models.layers import transposed
from primcache.models.layers.convolution import convolution
from primcache.models.layers.images import shows_its_layout, where_faster
from primcache.models.layers.layer import Layer
from primcache.models.layers.linear import linear
from primcache.ops import interpolation, pooling
from primcache.ops.arguments import integers
from primcache.ops.interpolation import INTERPOLATE, interpolate

_WINDOW = {"stride": None, "padding": 0}
_MAXIMUM = {**_WINDOW, "dilation": 1, "ceil_mode": False}
_AVERAGE = {**_WINDOW, "ceil_mode": False, "count_include_pad": True, "divisor_override": None}
_INTERPOLATION = {
    "size": None,
    "scale_factor": None,
    "mode": "nearest",
    "align_corners": None,
    "recompute_scale_factor": None,
}
_LEAST_TO_POOL, _LEAST_TO_INTERPOLATE = 2**19, 2**17
_MEANS = {rank + 2: getattr(pooling, f"adaptive_avg_pool{rank}d") for rank in (1, 2, 3)}


@cache
def _unasked(op: Operator) -> Operator:
    """As a step that torch computes, with no fallback, if oneDNN's route has no kernel for it."""
    return replace(op, gradient=None)


def _maximum(_: int, __: Any, *given: Any) -> tuple[Any, ...]:
    return *pooling.window_of(*given[:3]), integers("dilation", given[3]), given[4]


def _average(_: int, __: Any, *given: Any) -> tuple[Any, ...]:
    return *pooling.window_of(*given[:3]), *given[3:]


def _adaptive(rank: int, input: Any, output_size: Any) -> tuple[Any, ...]:
    return (pooling.sizes_of(rank, input, output_size),)


def _can_lower(node: Node, input: Node, rank: int) -> bool:
    tensors = [*filter(nodes.is_tensor, node.all_input_nodes)]
    return tensors == [input] and shows_its_layout(input, rank)


def _pool(
    op: Operator, cls: str, defaults: Mapping[str, Any], attributes: Callable[..., Any]
) -> Layer:
    """Its function takes the operator's attributes as torch does, and a module has their names."""
    rank, function, names = int(op.name[-2]), getattr(pooling, op.name), [*op.attributes]

    def forward(module: Any, input: Tensor) -> Tensor | None:
        given = [getattr(module, name, None) for name in names]
        # torch's loops over adjacent channels are as fast as ours, and so is its mean.
        is_mean = len(given) == 1 and pooling.sizes_of(rank, input, given[0]) == (1,) * rank
        if is_mean or not input.is_contiguous() or getattr(module, "return_indices", False):
            return None
        return function(input, *given)

    def lower(node: Node) -> None:
        if function is pooling.adaptive_avg_pool2d and nodes.calls(node, "mean"):
            _lower_mean(node)
        elif nodes.calls(node, op.name) and nodes.is_inferred(node):
            bound = nodes.bind(node, "input", names[0], **defaults, return_indices=False)
            if bound and _can_lower(node, bound["input"], rank):
                nodes.replace(node, function, *(bound[name] for name in ("input", *names)))

    def call(_: None, input: Any, *given: Any) -> Call:
        return _unasked(op), (input,), attributes(rank, input, *given)

    modules = {f"torch.nn.modules.pooling.{cls}{rank}d": where_faster(forward, _LEAST_TO_POOL)}
    # torch's max_pool1d is as fast as ours.
    return Layer(function, {} if op.name == "max_pool1d" else modules, lower, call)


def _has_kernel(rank: int, mode: str) -> bool:
    return rank in (1, 2, 3) and mode in interpolation.modes_of(rank)


def _upsample(module: Any, input: Tensor) -> Tensor | None:
    if not (input.is_contiguous() and _has_kernel(input.dim() - 2, module.mode)):
        return None
    return interpolate(input, *[getattr(module, name) for name in _INTERPOLATION])


def _constant(factor: Any) -> Any:
    """Tracing `interpolate` has fixed a symbolic factor. None if not."""
    value = nodes.example(factor)
    is_fixed = isinstance(value, torch.SymFloat) and value.node.expr.is_number
    return nodes.hint(value) if is_fixed or isinstance(value, int | float) else None


def _lower_interpolation(node: Node) -> None:
    if node.target is not F.interpolate or not nodes.is_inferred(node):
        return
    bound, rank = nodes.bind(node, "input", **_INTERPOLATION, antialias=False), nodes.rank(node)
    if not bound or bound["antialias"] or not _has_kernel((rank or 0) - 2, bound["mode"]):
        return
    factors: Sequence[Any] = ()
    if (given := bound["scale_factor"]) is not None:
        spread = given if isinstance(given, list | tuple) else [given] * ((rank or 0) - 2)
        factors = bound["scale_factor"] = tuple(map(_constant, spread))
    if None in factors or not _can_lower(node, bound["input"], (rank or 0) - 2):
        return
    # Otherwise the nearest position depends on the layout, which a program may have changed.
    is_whole = all(factor == int(factor) for factor in factors)
    is_sure = {"nearest": is_whole, "nearest-exact": is_whole and bool(factors)}
    if rank == 3 or is_sure.get(bound["mode"], True):
        nodes.replace(node, interpolate, *(bound[name] for name in ("input", *_INTERPOLATION)))


def _interpolation(_: None, input: Any, *given: Any) -> Call:
    options: Any = *given, False
    attributes = interpolation.attributes_of(input.dim() - 2, *options)
    return _unasked(INTERPOLATE), (input,), attributes


class _Mean(NamedTuple):
    """It may be taken in turns, one dimension after another."""

    source: Node
    turns: tuple[Node, ...]
    averaged: set[int]
    left: list[int]
    """For each dimension of the result, the source's."""


def _mean_of(node: Node) -> _Mean | None:
    bound = nodes.bind(node, "input", "dim", keepdim=False) if nodes.calls(node, "mean") else None
    if not (bound and nodes.is_inferred(node) and node.all_input_nodes == [bound["input"]]):
        return None
    input, rank = bound["input"], nodes.rank(bound["input"])
    given = bound["dim"] if isinstance(bound["dim"], list | tuple) else [bound["dim"]]
    if not (rank and given and all(type(dim) is int for dim in given)):
        return None
    earlier = _mean_of(input) if nodes.only_user(input) is node else None
    if not (earlier and nodes.can_move_to(input, node)):
        earlier = _Mean(input, (), set(), [*range(rank)])
    dims = {earlier.left[dim] for dim in given}
    left = [dim for dim in earlier.left if bound["keepdim"] or dim not in dims]
    return _Mean(earlier.source, (node, *earlier.turns), earlier.averaged | dims, left)


def _has_positions_last(node: Node) -> bool:
    """Whether it is a convolution's result, but for steps that keep its batch and channels first.

    Otherwise three dimensions may as well be a transformer's, whose norms take means of features.
    """
    while node.target not in (convolution, transposed.conv_transpose):
        source = next(filter(nodes.is_tensor, node.all_input_nodes), None)
        if source is None or node.target is linear or nodes.calls(node, "transpose", "permute"):
            return False
        node = source
    return True


def _lower_mean(node: Node) -> None:
    if (mean := _mean_of(node)) is None:
        return
    input, result = mean.source, nodes.example(node)
    source, rank = nodes.form(input), nodes.rank(input) or 0
    if not (source and source.numel and rank in _MEANS and mean.averaged == {*range(2, rank)}):
        return
    if not result.is_contiguous() or result.dim() not in (2, rank):
        return
    if rank == 3 and not _has_positions_last(input):
        return

    def insert(value: Tensor, function: Callable[..., Tensor], *arguments: Any) -> Node:
        with node.graph.inserting_before(node):
            new = node.graph.call_function(function, arguments)
        new.meta = {**node.meta, "example_value": value, "is_primcache": True}
        return new

    flat, ones = result.flatten(1), (..., *[None] * (rank - 2))
    pooled = insert(flat[ones], _MEANS[rank], input, 1)
    if result.dim() == rank:
        # Strides of sizes of 1 decide later layouts, and a pool's may not be those of a mean.
        nodes.replace(node, operator.getitem, insert(flat, torch.flatten, pooled, 1), ones)
    else:
        nodes.replace(node, torch.flatten, pooled, 1)
    nodes.erase_unused(*mean.turns)


_KINDS: Sequence[Any] = (
    (pooling.MAX_POOLS, "MaxPool", _MAXIMUM, _maximum),
    (pooling.AVG_POOLS, "AvgPool", _AVERAGE, _average),
    (pooling.ADAPTIVE_AVG_POOLS, "AdaptiveAvgPool", {}, _adaptive),
)
_UPSAMPLE = {"torch.nn.modules.upsampling.Upsample": where_faster(_upsample, _LEAST_TO_INTERPOLATE)}
LAYERS = (
    *(_pool(op, *kind) for operators, *kind in _KINDS for op in operators),
    Layer(interpolate, _UPSAMPLE, _lower_interpolation, _interpolation),
)
