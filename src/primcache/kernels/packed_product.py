"""Rows times a packed weight, by our own product, which builds nothing for a new row count."""

from __future__ import annotations

from functools import partial

from primcache.core.collector import Steps
from primcache.core.formats import WeightFormat
from primcache.core.front import MOST_LOOPS
from primcache.core.operator import Candidate, Solution, stored_dtype
from primcache.core.steps import Matrix, Product
from primcache.kernels.products import Rows


def _solve(problem: Rows, uses_dot: bool = False) -> Solution:
    _, inner, columns, _, threads, *_ = problem.product
    rank, matrix = len(problem.result.shape), Matrix(stored_dtype(problem), columns, inner)
    return Solution(
        Steps(Product(matrix, problem.finish, uses_dot)),
        problem.stages_with(problem.source_stage),
        format=WeightFormat.of_matrix(matrix, threads),
        is_sizeless=True,
        reads_shapes=rank > MOST_LOOPS,
        axis=rank - 1,
        fixed_dims=1,
    )


FLOAT32 = Candidate("primcache:product", _solve)
WIDENING = Candidate("primcache:16-bit", _solve)
BFLOAT16_BY_DOT = Candidate("primcache:16-bit", partial(_solve, uses_dot=True))
INT8 = Candidate("primcache:int8", _solve)
INT8_BY_DOT = Candidate("primcache:int8", partial(_solve, uses_dot=True))
