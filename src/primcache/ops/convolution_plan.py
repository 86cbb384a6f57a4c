"""The steps of a convolution: into channels-last, through the kernel, and back if need be."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Protocol

import torch

from primcache.ops import arguments
from primcache.ops.fusion import FINITE, Epilogue, guard_odd_sum
from primcache.ops.row_product import SERIAL_BELOW
from primcache.runtime import native
from primcache.runtime.errors import Unsupported
from primcache.runtime.layout import Dims, Meta, channels_last_order, coalesce
from primcache.runtime.program import RESULT, Algorithm, Grid, Place, Problem, Program

# Batch and output sizes at which a weight layout must be oneDNN's choice, to count as steady.
_PROBES = ((1, 28), (1, 7), (1, 10), (8, 16), (1, 56))
_MOST_IMPLEMENTATIONS = 3


class Filter(NamedTuple):
    """A convolution, less the size of its input."""

    weight_shape: Dims
    dtype: torch.dtype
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

    def problem(self, shape: Dims, epilogue: Epilogue, threads: int) -> Problem:
        order = channels_last_order(len(shape))
        result = Meta.dense(self.output_shape(shape), self.dtype, order)
        work = result.numel * math.prod(self.weight_shape[1:])
        return Problem(
            "convolution",
            arguments.threads_for(work, threads, SERIAL_BELOW),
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


@functools.lru_cache(1024)
def steady_packing(filter: Filter, threads: int) -> Problem | None:
    """The layout of the fastest implementation that wants the same one at every input size."""
    probes = []
    for batch, size in _PROBES:
        parts = zip(filter.overhangs, filter.strides, strict=True)
        sizes = (max((size - 1) * stride + overhang, 1) for overhang, stride in parts)
        probe = filter.problem((batch, filter.channels, *sizes), Epilogue(), threads)
        probes.append(probe._replace(threads=threads, choose_layout=True))
    for skip in range(_MOST_IMPLEMENTATIONS):
        try:
            first, *others = (native.choose(probe._replace(skip=skip)) for probe in probes)
        except Unsupported:
            break
        if all(first.has_layout_of(other) for other in others):
            return probes[0]._replace(skip=skip)
    return None


class Direct(NamedTuple):
    """oneDNN's convolution primitive, on channels-last data."""

    filter: Filter
    shape: Dims
    epilogue: Epilogue
    threads: int
    packing: Problem | None
    weights_channels_last: bool
    checks_weights: bool

    @property
    def inner(self) -> int:
        return self.filter.weight_shape[1]

    def add_steps(self, program: Program, source: Place, result: Place, residual: Place) -> None:
        problem = self.filter.problem(self.shape, self.epilogue, self.threads)
        plain = self.filter.weights(self.weights_channels_last)
        weights = program.slot(1, plain)
        if self.checks_weights:
            # oneDNN skips the padding, where torch multiplies an infinite or NaN weight by zero.
            program.guard(weights, plain, FINITE)
        layout = self.packing
        if layout is None:
            layout = problem._replace(choose_layout=True)
            arranged = program.scratch(native.choose(layout).weights_bytes)
            reorder = Problem("reorder", problem.threads, plain, None, layout_of=layout)
            program.run(reorder, weights, arranged)
            weights = arranged
        self.epilogue.watch(program)
        bias = program.slot(2, problem.bias)
        problem = problem._replace(layout_of=layout)
        activation = problem.algorithm
        # float32 gemm applies activations in scalar code: slow, and its sigmoid of NaN is 0.
        is_gemm = native.implementation(problem) == "x64:gemm:jit"
        apart = activation.name and is_gemm and plain.dtype == torch.float32
        if apart:
            problem = problem._replace(algorithm=Algorithm())
        program.run(problem, source, result, weights, bias, residual)
        if apart:
            flat = Meta.dense((math.prod(self.filter.output_shape(self.shape)),), plain.dtype)
            eltwise = Problem("eltwise", problem.threads, flat, flat, algorithm=activation)
            program.run(eltwise, result, result)


class Core(Protocol):
    """The steps from a channels-last input to a channels-last result."""

    @property
    def epilogue(self) -> Epilogue: ...
    @property
    def threads(self) -> int: ...
    @property
    def inner(self) -> int:
        """The channels that each output sums over."""

    def add_steps(
        self, program: Program, source: Place, result: Place, residual: Place
    ) -> None: ...


class Convolution(NamedTuple):
    core: Core
    source: Meta
    result: Meta
    """Both are batch by channels by positions, and dense with the channels first or last."""
    sampled: Meta | None = None
    """The positions of a channels-last input that a strided 1x1 convolution reads."""

    def program(self) -> Program:
        program = Program()
        source = program.slot(0, self.sampled or self.source)
        if self.sampled:
            source = _gather(program, source, self.sampled)
        result = program.slot(RESULT.slot, self.result)
        residual = program.slot(3, self.result if self.core.epilogue.has_residual else None)
        guard_odd_sum(program, source, self.source, self.core.inner)
        reads, writes = source, result
        if not self.source.is_dense_in((0, 2, 1)):
            reads = program.scratch(self.source.span)
            program.run(self._transpose(self.source, (0, 2, 1)), source, reads)
        if not self.result.is_dense_in((0, 2, 1)):
            writes = program.scratch(self.result.span)
        self.core.add_steps(program, reads, writes, residual)
        if writes != result:
            written = Meta.dense(self.result.shape, self.result.dtype, (0, 2, 1))
            program.run(self._transpose(written, (0, 1, 2)), writes, result)
        return program

    def _transpose(self, source: Meta, order: Dims) -> Problem:
        result = Meta.dense(source.shape, source.dtype, order)
        shape, before, after = coalesce(source.shape, range(3), source.strides, result.strides)
        threads = arguments.threads_for(source.numel, self.core.threads, 8192)
        dtype = source.dtype
        return Problem("reorder", threads, Meta(shape, before, dtype), Meta(shape, after, dtype))


def _gather(program: Program, place: Place, sampled: Meta) -> Place:
    dense = Meta.dense(sampled.shape, sampled.dtype, channels_last_order(len(sampled.shape)))
    size = sampled.dtype.itemsize

    def positions(values: Dims, factor: int, missing: int) -> Dims:
        return (*(value * factor for value in (values[0], *values[2:])), missing)[:3]

    strides = (positions(meta.strides, size, 0) for meta in (sampled, dense))
    copy = program.scratch(dense.span)
    program.copy(
        place, copy, sampled.shape[1] * size, Grid(positions(sampled.shape, 1, 1), *strides)
    )
    return copy
