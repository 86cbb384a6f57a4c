"""A model's 1x1 convolutions of channels-first images, as the weight times each image.

That spares transposing the input and the result. It needs another packed format than a
channels-last image does, so the public convolutions, which keep one for all inputs, never use it.
"""

from __future__ import annotations

from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Packed, Solution
from primcache.core.primitive import Primitive
from primcache.core.steps import RESULT, Onednn
from primcache.kernels import processor
from primcache.kernels.convolution import Convolution
from primcache.kernels.epilogue import Epilogue

_LEAST_POSITIONS = 16
"""Fewer don't fill a vector."""


def _suits(problem: Convolution) -> bool:
    """oneDNN's fast products can't add a bias to each row, so it takes only layers with none."""
    return (
        problem.filter.is_pointwise
        and isinstance(problem.weight, Packed)
        and problem.weight.of_model
        and problem.filter.dtype == problem.weight.stored == FLOAT32
        and problem.epilogue == Epilogue()
        and not (problem.reads.is_dense_in((0, 2, 1)) or problem.writes.is_dense_in((0, 2, 1)))
    )


def _solve(problem: Convolution) -> Solution:
    images, result = problem.reads, problem.writes
    (_, channels, positions), outputs = images.shape, result.shape[1]
    # The model's own weight won't do: one that is mapped from a file may be misaligned, and would
    # be copied on every call.
    format = WeightFormat(Meta.dense((outputs, channels), FLOAT32), problem.threads)
    if positions < _LEAST_POSITIONS:
        return problem.solution(problem.as_product("by column").add_steps, format=format)
    steps, filters = Steps(), Meta.dense((1, outputs, channels), FLOAT32)
    work = result.numel * channels
    threads = processor.threads_for(work, problem.threads, processor.SERIAL_MULTIPLICATIONS)
    places = steps.slot(1, filters), steps.slot(RESULT.slot, result), steps.slot(0, images)
    steps.add(Onednn(Primitive("matmul", threads, filters, result, images), *places))
    return Solution(steps, problem.stages, format=format)


PLANAR = Candidate("onednn", _solve, _suits)
