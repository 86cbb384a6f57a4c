"""A convolution, and the steps around its kernel: into channels-last, and back if need be."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from primcache.core.collector import Steps
from primcache.core.dtypes import DType
from primcache.core.errors import require
from primcache.core.formats import WeightFormat
from primcache.core.layout import Dims, Meta, channels_last_order, coalesce
from primcache.core.operator import Packed, Solution, Stage
from primcache.core.primitive import SERIAL_ELEMENTS, SERIAL_MULTIPLICATIONS, Primitive, threads_for
from primcache.core.steps import RESULT, Copy, Grid, Onednn, Place
from primcache.kernels import quirks
from primcache.kernels.epilogue import Epilogue
from primcache.kernels.pointwise import Function
from primcache.kernels.row_product import RowProduct, WeightForm


class Filter(NamedTuple):
    """A convolution, less the size of its input."""

    weight_shape: Dims
    dtype: DType
    strides: Dims
    dilations: Dims
    pad_before: Dims
    pad_after: Dims
    groups: int

    @property
    def channels(self) -> int:
        return self.weight_shape[1] * self.groups

    @property
    def is_padded(self) -> bool:
        return any(self.pad_before) or any(self.pad_after)

    @property
    def is_pointwise(self) -> bool:
        return math.prod(self.weight_shape[2:]) == 1 and self.groups == 1 and not self.is_padded

    @property
    def overhangs(self) -> Dims:
        """By how much the window exceeds the padding, in each spatial dimension."""
        parts = (self.weight_shape[2:], self.dilations, self.pad_before, self.pad_after)
        return tuple(
            (size - 1) * dilation + 1 - before - after
            for size, dilation, before, after in zip(*parts, strict=True)
        )

    def output_shape(self, shape: Dims) -> Dims:
        parts = zip(shape[2:], self.overhangs, self.strides, strict=True)
        sizes = ((size - overhang) // stride + 1 for size, overhang, stride in parts)
        return (shape[0], self.weight_shape[0], *sizes)

    def weights(self, channels_last: bool = False) -> Meta:
        """The plain weight, with oneDNN's separate dimension for groups."""
        outputs, *rest = self.weight_shape
        leading = (self.groups, outputs // self.groups) if self.groups > 1 else (outputs,)
        shape = (*leading, *rest)
        order = list(range(len(shape)))
        if channels_last:
            order.append(order.pop(len(leading)))
        return Meta.dense(shape, self.dtype, order)

    def primitive(self, shape: Dims, epilogue: Epilogue, threads: int) -> Primitive:
        order = channels_last_order(len(shape))
        result = Meta.dense(self.output_shape(shape), self.dtype, order)
        work = result.numel * math.prod(self.weight_shape[1:])
        return Primitive(
            "convolution",
            threads_for(work, threads, SERIAL_MULTIPLICATIONS),
            Meta.dense(shape, self.dtype, order),
            result,
            self.weights(),
            Meta.dense(self.weight_shape[:1], self.dtype) if epilogue.has_bias else None,
            result if epilogue.has_residual else None,
            epilogue.activation,
            strides=self.strides,
            dilations=self.dilations,
            pad_before=self.pad_before,
            pad_after=self.pad_after,
        )


class Convolution(NamedTuple):
    filter: Filter
    shape: Dims
    """Of the batch of inputs, less the positions that a strided 1x1 window never reads."""
    weight: Meta | Packed
    epilogue: Epilogue
    reads: Meta
    writes: Meta
    """Both are batch by channels by positions, and dense with the channels first or last."""
    sampled: Meta | None
    """The positions of a channels-last input that a strided 1x1 window reads."""
    stages: tuple[Stage | None, ...]
    """Of every operand but the weight."""
    result: Meta
    threads: int
    activation: Function
    """The epilogue's, as our own kernels name it."""
    residual: Meta | None
    has_scale: bool = False
    """Whether the bias has a second row, with a factor for each output's sums."""

    @property
    def family(self) -> object:
        return self.filter.weight_shape, isinstance(self.weight, Packed)

    def primitive(self) -> Primitive:
        return self.filter.primitive(self.shape, self.epilogue, self.threads)

    def as_product(self, weights: WeightForm) -> RowProduct:
        """What a 1x1 convolution comes to."""
        (batch, inner, positions), columns = self.reads.shape, self.writes.shape[1]
        sizes = batch * positions, inner, columns
        product = RowProduct(*sizes, self.filter.dtype, self.threads, weights, self.epilogue)
        return product._replace(method="one kernel")

    def solution(
        self,
        add_core: Callable[[Steps, Place, Place, Place], None],
        weight_stage: Stage | None = None,
        format: WeightFormat | None = None,
    ) -> Solution:
        """`add_core` takes the places of a channels-last input, result and residual."""
        require(not self.has_scale, "oneDNN takes no scale for each output")
        steps = Steps()
        source = steps.slot(0, self.sampled or self.reads)
        if self.sampled:
            source = _gather(steps, source, self.sampled)
        result = steps.slot(RESULT.slot, self.writes)
        residual = steps.slot(3, self.writes if self.epilogue.has_residual else None)
        quirks.guard_odd_sum(steps, source, self.reads, self.filter.weight_shape[1])
        reads, writes = source, result
        if not self.reads.is_dense_in((0, 2, 1)):
            reads = steps.scratch(self.reads.span)
            steps.add(Onednn(self._transpose(self.reads, (0, 2, 1)), source, reads))
        if not self.writes.is_dense_in((0, 2, 1)):
            writes = steps.scratch(self.writes.span)
        add_core(steps, reads, writes, residual)
        if writes != result:
            written = Meta.dense(self.writes.shape, self.writes.dtype, (0, 2, 1))
            steps.add(Onednn(self._transpose(written, (0, 1, 2)), writes, result))
        return Solution(steps, (self.stages[0], weight_stage, *self.stages[2:]), format=format)

    def _transpose(self, source: Meta, order: Dims) -> Primitive:
        result = Meta.dense(source.shape, source.dtype, order)
        shape, before, after = coalesce(source.shape, range(3), source.strides, result.strides)
        threads = threads_for(source.numel, self.threads, SERIAL_ELEMENTS)
        dtype = source.dtype
        return Primitive("reorder", threads, Meta(shape, before, dtype), Meta(shape, after, dtype))


def _gather(steps: Steps, place: Place, sampled: Meta) -> Place:
    dense = Meta.dense(sampled.shape, sampled.dtype, channels_last_order(len(sampled.shape)))
    size = sampled.dtype.itemsize

    def positions(values: Dims, factor: int, missing: int) -> Dims:
        return (*(value * factor for value in (values[0], *values[2:])), missing)[:3]

    strides = (positions(meta.strides, size, 0) for meta in (sampled, dense))
    copy = steps.scratch(dense.span)
    grid = Grid(positions(sampled.shape, 1, 1), *strides)
    steps.add(Copy(place, copy, sampled.shape[1] * size, grid))
    return copy
