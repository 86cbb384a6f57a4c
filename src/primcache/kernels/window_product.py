"""A model's float32 convolutions by our own product, in which each window is a row.

It takes channels-last images of any size with nothing to build.
"""

from __future__ import annotations

import math

from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.formats import WeightFormat
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Packed, Solution
from primcache.core.steps import Finish, Matrix, Place, Product, Windows
from primcache.kernels import processor
from primcache.kernels.convolution import Convolution

_PANEL_COLUMNS = 16

_LEAST_OUTPUTS = 32
"""With fewer, copying a window takes a large part of the time."""


def _suits(problem: Convolution) -> bool:
    filter, weight = problem.filter, problem.weight
    outputs, _, *window = filter.weight_shape
    fills_panels = outputs >= _LEAST_OUTPUTS and outputs % _PANEL_COLUMNS == 0
    return (
        isinstance(weight, Packed)
        and weight.of_model
        and filter.dtype == weight.stored == FLOAT32
        and (filter.is_pointwise or (filter.groups == 1 and len(window) <= 2 and fills_panels))
        and processor.multiplies_models()
    )


def _panels_by_tap(problem: Convolution) -> WeightFormat:
    """A matrix whose inputs go by the window's taps, and then by channel."""
    outputs, channels, *window = problem.filter.weight_shape
    shape = outputs // _PANEL_COLUMNS, _PANEL_COLUMNS, channels, math.prod(window)
    return WeightFormat(Meta.dense(shape, FLOAT32, (0, 3, 2, 1)), problem.threads)


def _windows(problem: Convolution) -> Windows:
    filter = problem.filter

    def pair(values: Dims, height: int = 1) -> Dims:
        return (height, *values)[-2:]

    return Windows(
        filter.channels,
        pair(problem.shape[2:]),
        pair(filter.output_shape(problem.shape)[2:]),
        pair(filter.weight_shape[2:]),
        pair(filter.strides),
        pair(filter.dilations),
        pair(filter.pad_before, 0),
    )


def _solve(problem: Convolution) -> Solution:
    (batch, outputs, positions), threads = problem.writes.shape, problem.threads
    matrix = Matrix(FLOAT32, outputs, math.prod(problem.filter.weight_shape[1:]))
    isa, is_pointwise = processor.isa(), problem.filter.is_pointwise
    windows = Windows() if is_pointwise else _windows(problem)

    def add_steps(steps: Steps, source: Place, result: Place, residual: Place) -> None:
        bias = steps.slot(2, Meta.dense((outputs,), FLOAT32) if problem.epilogue.has_bias else None)
        finish = Finish(FLOAT32, result, bias, residual, *problem.activation)
        rows = batch * positions
        steps.add(Product(isa, threads, rows, matrix, source, Place(1), finish, windows))

    format = (
        WeightFormat.of_matrix(matrix, threads, isa) if is_pointwise else _panels_by_tap(problem)
    )
    return problem.solution(add_steps, format=format)


WINDOW_PRODUCT = Candidate("primcache:product", _solve, _suits)
