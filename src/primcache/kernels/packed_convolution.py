"""A model's convolutions by our own product, in which each window is a row.

They take images of any size and layout with nothing to build. Winograd's method needs 4/9 of the
multiplications, but its rounding error follows the largest products in a window and not each one,
so the public convolutions never use it.
"""

from __future__ import annotations

import math
from functools import partial

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.formats import WeightFormat
from primcache.core.operator import Candidate, Solution, stored_dtype
from primcache.core.window_steps import in_3d
from primcache.kernels.convolution import Convolution


def _solve(problem: Convolution, uses_dot: bool = False, by_winograd: bool = False) -> Solution:
    filter = problem.filter
    outputs, channels, *window = filter.weight_shape
    matrix = steps.Matrix(stored_dtype(problem), outputs, channels * math.prod(window))

    finish = problem.epilogue.finish(filter.dtype, problem.activation)
    step = steps.Convolution(
        steps.Product(matrix, finish._replace(has_scale=problem.has_scale), uses_dot),
        len(window),
        in_3d(tuple(window)),
        in_3d(filter.strides),
        in_3d(filter.dilations),
        in_3d(filter.pad_before, 0),
        filter.groups,
        by_winograd,
    )
    _, _, bias_stage, residual_stage = problem.stages
    is_broadcast = problem.residual and problem.residual.shape != problem.result.shape
    return Solution(
        Steps(step),
        (None, None, bias_stage, residual_stage if is_broadcast else None),
        format=WeightFormat.of_matrix(matrix, problem.threads),
        is_sizeless=True,
        reads_shapes=True,
        writes_any_strides=True,
    )


PRODUCT = Candidate("primcache:product", _solve)
BY_DOT = Candidate("primcache:product", partial(_solve, uses_dot=True))
WINOGRAD = Candidate("primcache:winograd", partial(_solve, by_winograd=True))
