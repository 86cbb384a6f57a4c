"""conv_transpose1d, conv_transpose2d and conv_transpose3d."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Gradient, Operand, Operator, Packed, Saved
from primcache.kernels import routing
from primcache.kernels.convolution import Filter
from primcache.kernels.transposed import Transposed
from primcache.ops import arguments, fusion
from primcache.ops.arguments import each, integer, integers
from primcache.ops.convolution import eager_order
from primcache.ops.normalization import suggested_order
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.compat import is_any_autocast_enabled
from primcache.pytorch.dispatch import call


def _problem(
    rank: int,
    threads: int,
    input: Operand,
    weight: Operand,
    bias: Operand,
    *attributes: Any,
    order: Dims | None = None,
) -> Transposed:
    given, values = arguments.tensor(input), arguments.tensor(weight)
    dtype = fusion.require_one_dtype(given, values, bias)
    source = arguments.batched(given, rank)
    require(len(values.shape) == rank + 2, "the weight has the wrong rank")
    groups, window = attributes[3], values.shape[2:]
    stride, padding, extra, dilation = (each(rank, attributes[index]) for index in (0, 1, 2, 4))
    parts = stride, dilation, padding, extra
    require({*map(len, parts)} == {rank}, "a parameter has the wrong length")
    if not source.numel or not values.numel:
        raise Unsupported("empty")
    require(source.shape[1] == values.shape[0], "the channel counts differ")
    require(groups > 0 and values.shape[0] % groups == 0, "the groups don't divide the inputs")
    shape = [source.shape[0], values.shape[1] * groups]
    for size, taps, hop, gap, pad, more in zip(source.shape[2:], window, *parts, strict=True):
        is_valid = min(hop, gap) > 0 and pad >= 0 and 0 <= more < max(hop, gap)
        require(is_valid and max(hop, gap, pad) < 2**20, "a parameter is out of range")
        shape.append((size - 1) * hop - 2 * pad + (taps - 1) * gap + more + 1)
    require(min(shape) > 0, "the padding is larger than the result")
    bias = None if bias is None else arguments.tensor(bias)
    require(not bias or bias.shape == (shape[1],), "the bias is not one value for each output")
    filter = Filter(values.shape, dtype, stride, dilation, padding, padding, groups)
    dense = Meta.dense(tuple(shape), dtype, order or eager_order(source, values, filter, extra))
    result = Meta(dense.shape[-len(given.shape) :], dense.strides[-len(given.shape) :], dtype)
    return Transposed(given, values, bias, window, *parts, groups, result, threads)


def _reference(rank: int, input: Tensor, weight: Tensor, bias: Any, *attributes: Any) -> Tensor:
    # Under vmap, torch takes the rank from the length of these.
    spread = [value if index == 3 else each(rank, value) for index, value in enumerate(attributes)]
    result: Tensor = getattr(F, f"conv_transpose{rank}d")(input, weight, bias, *spread)
    return result


def _backward(rank: int, gradient: Tensor, saved: Saved) -> tuple[Tensor | None, ...]:
    input, weight, _ = saved.operands
    stride, padding, extra, groups, dilation = saved.attributes
    unbatched = input.dim() == rank + 1
    if unbatched:
        input, gradient = input[None], gradient[None]
    for_input, *others = torch.ops.aten.convolution_backward(
        gradient,
        input,
        weight,
        saved.shapes[2],
        *(each(rank, values) for values in (stride, padding, dilation)),
        *(True, each(rank, extra), groups, list(saved.wanted)),
    )
    return for_input[0] if unbatched and saved.wanted[0] else for_input, *others


def _operator(rank: int) -> Operator:
    sizes = dict.fromkeys(("stride", "padding", "output_padding"), "SymInt[]")
    return Operator(
        name=f"conv_transpose{rank}d",
        family="dense",
        operands=("input", "weight", "bias?"),
        attributes={**sizes, "groups": "SymInt", "dilation": "SymInt[]"},
        reference=partial(_reference, rank),
        problem=partial(_problem, rank),
        candidates=routing.of("transposed convolutions"),
        gradient=Gradient(partial(_backward, rank), reads=((0, 1),) * 3),
        reads_flags=True,
        takes_order=True,
    )


OF_WEIGHTS = _operator(1), _operator(2), _operator(3)


def as_matrix(weight: Tensor) -> Tensor:
    """An ungrouped weight as a linear layer's, whose outputs go by tap and then by channel."""
    return weight.movedim(1, -1).flatten(1).T.contiguous()


def form_of(weight: Meta) -> tuple[Dims, bool]:
    """What `as_matrix` loses: the window, and whether torch takes the weight for channels-last."""
    return weight.shape[2:], suggested_order(arguments.as_pictures(weight)) is not None


def _of_matrix(op: Operator) -> Operator:
    """For a weight that was packed `as_matrix`. Its `form_of` follows the other attributes."""

    def original(shape: Sequence[int], window: Dims, is_channels_last: bool) -> tuple[Dims, Dims]:
        sizes = shape[1], shape[0] // math.prod(window), *window
        return sizes, channels_last_order(len(sizes)) if is_channels_last else (*range(len(sizes)),)

    def problem(
        threads: int, input: Operand, weight: Packed, bias: Operand, *rest: Any, **named: Any
    ) -> Any:
        shape, order = original(weight.values.shape, *rest[-2:])
        values = Meta.dense(shape, weight.values.dtype, order)
        plain: Any = op.problem(threads, input, values, bias, *rest[:-2], **named)
        return plain._replace(weight=weight)

    def reference(input: Tensor, matrix: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        shape, order = original(matrix.shape, *rest[-2:])
        weight = torch.empty_permuted(shape, order, dtype=matrix.dtype, device=matrix.device)
        weight.copy_(matrix.T.unflatten(1, (*shape[2:], shape[1])).movedim(-1, 1))
        return op.reference(input, weight, bias, *rest[:-2])

    attributes = {**op.attributes, "kernel_size": "SymInt[]", "channels_last": "bool"}
    return replace(
        op,
        name=f"model_{op.name}",
        attributes=attributes,
        problem=problem,
        reference=reference,
        gradient=None,
    )


OF_MATRICES = tuple(map(_of_matrix, OF_WEIGHTS))
OPERATORS = *OF_WEIGHTS, *OF_MATRICES


class TransposedFunction(Protocol):
    def __call__(
        self,
        input: Kind,
        weight: Array,
        bias: Array | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        dilation: int | Sequence[int] = 1,
    ) -> Kind: ...


def attributes_of(
    stride: Any, padding: Any, output_padding: Any, groups: int, dilation: Any
) -> tuple[Any, ...]:
    return (
        integers("stride", stride),
        integers("padding", padding),
        integers("output_padding", output_padding),
        integer("groups", groups),
        integers("dilation", dilation),
    )


def call_cast(op: Operator, operands: Sequence[Any], attributes: tuple[Any, ...]) -> Any:
    return call(
        op, tuple(fusion.autocast(operands) if is_any_autocast_enabled() else operands), attributes
    )


def _function(op: Operator) -> TransposedFunction:
    def public(
        input: Kind,
        weight: Array,
        bias: Array | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        output_padding: int | Sequence[int] = 0,
        groups: int = 1,
        dilation: int | Sequence[int] = 1,
    ) -> Kind:
        attributes = attributes_of(stride, padding, output_padding, groups, dilation)
        return call_cast(op, (input, weight, bias), attributes)

    return arguments.published(public, op.name, f"``torch.nn.functional.{op.name}``.")


conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_function, OF_WEIGHTS)
