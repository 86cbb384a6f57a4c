"""What a compiled decoder has between its products. None of these has a public function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primcache.core.errors import require
from primcache.core.layout import Dims, Meta, broadcast_shape, elementwise_result
from primcache.core.operator import Operand, Operator, Problem
from primcache.kernels import copies, rotary, routing
from primcache.kernels.pointwise import Function, Pointwise
from primcache.ops import arguments, fusion

GATES = ("silu", "gelu", "gelu_tanh")
"""The values of ``activation=`` that `GATE` takes."""


def _operator(
    name: str,
    operands: tuple[str, ...],
    reference: Callable[..., Tensor],
    problem: Callable[..., Problem],
    rows: str,
    **attributes: str,
) -> Operator:
    candidates = routing.of(rows)
    return Operator(name, "decoder", operands, attributes, reference, problem, candidates, None)


def _rotary_problem(threads: int, *operands: Operand) -> rotary.Rotary:
    dtype = fusion.require_one_dtype(*operands)
    source, cos, sin = metas = [*map(arguments.tensor, operands)]
    require(all(0 < len(meta.shape) <= rotary.RANK for meta in metas), "too many dimensions")
    require(all(meta.strides[-1] == 1 for meta in metas), "the features have gaps")
    width = cos.shape[-1]
    turned = source._replace(shape=(*source.shape[:-1], width))
    fits = all(broadcast_shape(turned.shape, meta.shape) == turned.shape for meta in (cos, sin))
    require(fits, "the angles don't broadcast to the input")
    require(sin.shape[-1] == width, "cos and sin differ in width")
    require(width <= source.shape[-1], "the angles are wider than the input")
    require(width % 2 == 0, "the features have no halves")
    result = Meta.dense(source.shape, dtype)
    if turned == source:
        terms = [elementwise_result(source.shape, dtype, it) for it in (metas[:2], [result, sin])]
        result = elementwise_result(source.shape, dtype, terms)
    require(result.strides[-1] == 1, "the result's features would have gaps")
    return rotary.Rotary(source, cos, sin, result, threads)


def _rotary_by_torch(input: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned, kept = input[..., : cos.shape[-1]], input[..., cos.shape[-1] :]
    first, second = turned.tensor_split(2, -1)
    result = turned * cos + torch.cat((-second, first), -1) * sin
    return torch.cat((result, kept), -1) if kept.shape[-1] else result


def _gate_problem(threads: int, gate: Operand, other: Operand, activation: str) -> Pointwise:
    dtype = fusion.require_one_dtype(gate, other)
    gate, other = map(arguments.tensor, (gate, other))
    require(gate.shape == other.shape and activation in GATES, "no kernel takes this gate")
    activated = elementwise_result(gate.shape, dtype, [gate])
    result = elementwise_result(gate.shape, dtype, [activated, other])
    return Pointwise(Function(f"gated_{activation}"), (gate, other), result, threads)


def _gate_by_torch(gate: Tensor, other: Tensor, activation: str) -> Tensor:
    op, parameters = fusion.ACTIVATIONS[activation]
    return op.reference(gate, *parameters) * other


def _scale_problem(threads: int, input: Operand, factor: Any) -> Pointwise:
    dtype, source = fusion.require_one_dtype(input), arguments.tensor(input)
    require(arguments.is_real(factor), "the factor is no finite number")
    # The two zeros are equal as parts of a key.
    require(factor != 0, "the factor is zero")
    result = elementwise_result(source.shape, dtype, [source, Meta((), (), dtype)])
    return Pointwise(Function("scale", (float(factor),)), (source,), result, threads)


def _without(shape: Dims, dim: int) -> Dims:
    return shape[:dim] + shape[dim + 1 :]


def _cat_problem(_: int, *given: Any) -> copies.Concatenation:
    *operands, dim = given
    dtype = fusion.require_one_dtype(*operands)
    parts = tuple(arguments.tensor(each) for each in operands if each is not None)
    shape = parts[0].shape
    require(0 <= dim < len(shape), "there is no such dimension")
    others = {(len(part.shape), _without(part.shape, dim)) for part in parts}
    require(len(others) == 1, "the other dimensions differ")
    shape = *shape[:dim], sum(part.shape[dim] for part in parts), *shape[dim + 1 :]
    return copies.Concatenation(parts, dim, Meta.dense(shape, dtype))


def _cat_by_torch(*given: Any) -> Tensor:
    *parts, dim = given
    return torch.cat([part for part in parts if part is not None], dim).contiguous()


def _index_copy_problem(
    _: int, index: Operand, source: Operand, dim: int, shape: Dims
) -> copies.IndexCopy:
    dtype = fusion.require_one_dtype(source)
    index, source = map(arguments.tensor, (index, source))
    require(len(source.shape) == len(shape) and -len(shape) <= dim < len(shape), "no such dim")
    dim %= len(shape)
    require(_without(source.shape, dim) == _without(shape, dim), "the other dimensions differ")
    is_list = index.dtype.name == "int64" and index.shape == source.shape[dim : dim + 1]
    require(is_list and index.is_dense_in([0]), "the indices don't fit")
    return copies.IndexCopy(source, dim, Meta.dense(shape, dtype))


ROTARY = _operator("rotary", ("input", "cos", "sin"), _rotary_by_torch, _rotary_problem, "rotary")
"""Turns as many features as cos has, the first half with the second, and keeps the rest."""
GATE = _operator(
    "gate", ("input", "other"), _gate_by_torch, _gate_problem, "gate and scale", activation="str"
)
SCALE = _operator("scale", ("input",), torch.mul, _scale_problem, "gate and scale", factor="float")
_PARTS = "first", "second?", "third?", "fourth?"
CAT = _operator("cat", _PARTS, _cat_by_torch, _cat_problem, "cat", dim="int")
"""Its result is contiguous. Of one part, it makes a copy."""
INDEX_COPY = _operator(
    "index_copy",
    ("index", "source"),
    lambda index, source, dim, shape: source.new_empty(shape).index_copy_(dim, index, source),
    _index_copy_problem,
    "index_copy",
    dim="int",
    shape="SymInt[]",
)
"""Writes only a part of its result, so a program gives it a contiguous destination."""
OPERATORS = (ROTARY, GATE, SCALE, CAT, INDEX_COPY)
