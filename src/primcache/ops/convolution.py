"""conv1d, conv2d and conv3d."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import DType
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import (
    Gradient,
    Operand,
    Operator,
    Packed,
    Saved,
    Stage,
    stage_unless_matching,
)
from primcache.kernels import routing
from primcache.kernels.convolution import Convolution, Filter
from primcache.ops import arguments, fusion
from primcache.ops.arguments import each, integer, integers
from primcache.pytorch import compat
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.tensors import dtype_of, empty


class Sides(NamedTuple):
    """Padding that a model's layer has taken in, which may differ before and after."""

    before: Sequence[int]
    after: Sequence[int]


_SIDES = "sides"
"""As `named_padding`, says that `padding` has all that comes before, and then all that is after."""


def _filter(
    weight_shape: Dims,
    dtype: DType,
    stride: Dims,
    padding: Dims,
    named_padding: str | None,
    dilation: Dims,
    groups: int,
) -> Filter:
    rank = len(weight_shape) - 2
    stride, padding, dilation = (each(rank, values) for values in (stride, padding, dilation))
    before = after = padding
    if named_padding == _SIDES:
        before, after = padding[:rank], padding[rank:]
    if named_padding == "same":
        totals = [(size - 1) * gap for size, gap in zip(weight_shape[2:], dilation, strict=False)]
        before = tuple(total // 2 for total in totals)
        after = tuple(total - total // 2 for total in totals)
    return Filter(weight_shape, dtype, stride, dilation, before, after, groups)


def _require_valid(filter: Filter, shape: Dims, named_padding: str | None) -> None:
    rank = len(shape) - 2
    lengths = {*map(len, (filter.strides, filter.pad_before, filter.pad_after, filter.dilations))}
    require(lengths == {rank}, "a parameter has the wrong length")
    steps = (*filter.strides, *filter.dilations, filter.groups)
    require(
        min(steps) > 0 and min(*filter.pad_before, *filter.pad_after) >= 0,
        "a parameter is out of range",
    )
    require(
        max(*steps, *filter.pad_before, *filter.pad_after) < 2**20, "a parameter is beyond oneDNN"
    )
    is_known = named_padding in (None, "valid", _SIDES) or (
        named_padding == "same" and max(filter.strides) == 1
    )
    require(is_known, "torch doesn't take this padding")
    require(shape[1] == filter.channels, "the channel counts differ")
    require(filter.weight_shape[0] % filter.groups == 0, "the groups don't divide the outputs")
    if not math.prod(shape) or not math.prod(filter.weight_shape):
        raise Unsupported("empty")
    require(min(filter.output_shape(shape)) > 0, "the window is larger than the input")


def eager_order(source: Meta, weight: Meta, filter: Filter, extra: Dims | None = None) -> Dims:
    """The dimension order of eager's result, which depends on the backend that torch picks.

    `extra` is the output padding of a transposed convolution.
    """
    rank = len(source.shape)
    # torch reads only the metadata, so the memory behind these is never touched.
    tensors = [empty(source), empty(weight)]
    stride, dilation = filter.strides, filter.dilations
    padding = tuple(map(max, filter.pad_before, filter.pad_after))
    if rank == 3:
        if not tensors[0].is_contiguous():
            tensors[0] = empty(Meta.dense(source.shape, source.dtype))
        tensors = [tensor.unsqueeze(2) for tensor in tensors]
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    added = (0, 0, 0, *(extra or ()))[-len(stride) :]
    options = (stride, padding, dilation, extra is not None, added, filter.groups)
    chosen = compat.convolution_format(*tensors, *options)
    return tuple(range(rank)) if chosen == torch.contiguous_format else channels_last_order(rank)


def _problem(
    rank: int,
    threads: int,
    input: Operand,
    weight: Operand,
    bias: Operand,
    residual: Operand,
    *attributes: Any,
    order: Dims | None = None,
) -> Convolution:
    given = arguments.tensor(input)
    weight = weight if isinstance(weight, Packed) else arguments.tensor(weight)
    values = weight.values if isinstance(weight, Packed) else weight
    dtype = fusion.require_one_dtype(given, values, bias, residual)
    require(len(values.shape) == rank + 2, "the weight has the wrong rank")
    unbatched = len(given.shape) == rank + 1
    source = arguments.batched(given, rank)
    filter = _filter(values.shape, dtype, *attributes[:-1])
    _require_valid(filter, source.shape, named_padding=attributes[2])
    bias_stage, has_scale = None, False
    if isinstance(bias, Meta):
        is_of_model = isinstance(weight, Packed) and weight.of_model
        has_scale = is_of_model and bias.shape == (2, values.shape[0])
        require(
            has_scale or bias.shape == values.shape[:1], "the bias is not one value for each output"
        )
        bias_stage = stage_unless_matching(bias, Meta.dense(bias.shape, dtype))

    def as_given(meta: Meta) -> Meta:
        return Meta(meta.shape[unbatched:], meta.strides[unbatched:], dtype)

    last = channels_last_order(rank + 2)
    shape = filter.output_shape(source.shape)
    result = Meta.dense(shape, dtype, order or eager_order(source, values, filter))
    view = None
    if filter.is_pointwise and shape[2:] != source.shape[2:]:
        steps = (a * b for a, b in zip(source.strides[2:], filter.strides, strict=True))
        view = source = Meta((*source.shape[:2], *shape[2:]), (*source.strides[:2], *steps), dtype)
    input_stage = sampled = None
    if view and rank <= 2 and view.strides[1] == 1:
        sampled, source = view, Meta.dense(view.shape, dtype, last)
    elif view or not (source.is_dense_in(last) or source.is_dense_in(range(rank + 2))):
        source = Meta.dense(source.shape, dtype, last)
        input_stage = Stage(as_given(source), view=view and as_given(view))

    residual_stage = fusion.residual_stage(residual, as_given(Meta.dense(shape, dtype, last)))
    return Convolution(
        filter,
        source.shape,
        weight,
        fusion.epilogue(bias, residual, attributes[-1]),
        _by_position(source),
        _by_position(result),
        sampled,
        (input_stage, None, bias_stage, residual_stage),
        as_given(result),
        threads,
        fusion.function_of(attributes[-1]),
        None if residual is None else arguments.tensor(residual),
        has_scale,
    )


def _by_position(meta: Meta) -> Meta:
    is_last = meta.is_dense_in(channels_last_order(len(meta.shape)))
    shape = (*meta.shape[:2], math.prod(meta.shape[2:]))
    return Meta.dense(shape, meta.dtype, (0, 2, 1) if is_last else None)


def _operator(rank: int) -> Operator:
    function = getattr(F, f"conv{rank}d")

    def reference(
        input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
    ) -> Tensor:
        stride, padding, named_padding, dilation, groups, activation = rest
        # Under vmap, torch takes the rank from the length of these.
        stride, padding, dilation = [each(rank, values) for values in (stride, padding, dilation)]
        if named_padding == _SIDES and len(padding) == 2 * rank:
            pairs = zip(padding[:rank][::-1], padding[rank:][::-1], strict=True)
            input = F.pad(input, [amount for pair in pairs for amount in pair])
            padding = (0,) * rank
        elif named_padding is not None:
            padding = named_padding
        if isinstance(bias, Tensor) and bias.shape == (2, weight.shape[0]):
            shift, scale = bias.reshape(2, -1, *[1] * rank)
            sums = function(input, weight, None, stride, padding, dilation, groups)
            product = sums * scale + shift
        else:
            product = function(input, weight, bias, stride, padding, dilation, groups)
        return fusion.finish(product, residual, activation)

    def backward(gradient: Tensor, saved: Saved) -> tuple[Tensor | None, ...]:
        for_residual = gradient = fusion.before_activation(gradient, saved, reference)
        input, weight = saved.operands[:2]
        if not any(saved.wanted[:3]):
            return None, None, None, for_residual
        unbatched = input.dim() == rank + 1
        if unbatched:
            input, gradient = input[None], gradient[None]
        filter = _filter(tuple(weight.shape), dtype_of(weight.dtype), *saved.attributes[:-1])
        # torch's formula takes only symmetric padding.
        pairs = zip(filter.pad_before[::-1], filter.pad_after[::-1], strict=True)
        extra = [amount for before, after in pairs for amount in (0, after - before)]
        for_input, for_weight, for_bias = torch.ops.aten.convolution_backward(
            gradient,
            F.pad(input, extra) if any(extra) else input,
            weight,
            weight.shape[:1] if saved.wanted[2] else None,
            *(filter.strides, filter.pad_before, filter.dilations, False, [0] * rank),
            filter.groups,
            list(saved.wanted[:3]),
        )
        if saved.wanted[0]:
            for_input = F.pad(for_input, [-amount for amount in extra]) if any(extra) else for_input
            for_input = for_input[0] if unbatched else for_input
        return for_input, for_weight, for_bias, for_residual

    return Operator(
        name=f"conv{rank}d",
        family="dense",
        operands=("input", "weight", "bias?", "residual?"),
        attributes={
            "stride": "SymInt[]",
            "padding": "SymInt[]",
            "named_padding": "str?",
            "dilation": "SymInt[]",
            "groups": "SymInt",
            "activation": "str?",
        },
        reference=reference,
        problem=partial(_problem, rank),
        candidates=routing.of("convolutions"),
        gradient=Gradient(backward, reads=((0, 1),) * 3),
        reads_flags=True,
        takes_order=True,
    )


OPERATORS = CONV1D, CONV2D, CONV3D = _operator(1), _operator(2), _operator(3)


class ConvolutionFunction(Protocol):
    def __call__(
        self,
        input: Kind,
        weight: Array | PackedWeight,
        bias: Array | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        residual: Array | None = None,
    ) -> Kind: ...


def attributes_of(stride: Any, padding: Any, dilation: Any, groups: int) -> tuple[Any, ...]:
    """The operator's attributes, less the activation, for torch's arguments."""
    name = padding if isinstance(padding, str) else None
    if isinstance(padding, Sides):
        name, padding = _SIDES, (*padding.before, *padding.after)
    return (
        integers("stride", stride),
        (0,) if isinstance(padding, str) else integers("padding", padding),
        name,
        integers("dilation", dilation),
        integer("groups", groups),
    )


def _function(op: Operator) -> ConvolutionFunction:
    def public(
        input: Kind,
        weight: Array | PackedWeight,
        bias: Array | None = None,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        *,
        activation: str | None = None,
        residual: Array | None = None,
    ) -> Kind:
        if getattr(bias, "ndim", 1) == 2:  # which is a shift and a scale in a model's layer
            raise RuntimeError(f"{op.name}: expected a bias of 1 dimension, got one of 2")
        attributes = attributes_of(stride, padding, dilation, groups)
        return fusion.call_fused(op, (input, weight, bias), attributes, activation, residual)

    doc = f"``activation({op.name}(input, weight) + bias + residual)``, with torch's parameters."
    return arguments.published(public, op.name, doc)


conv1d, conv2d, conv3d = map(_function, OPERATORS)
