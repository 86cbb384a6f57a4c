"""Rows times a packed weight, by our own product, which builds nothing for a new row count.

The weight is stored in int8 or in 16 bits, or is a model's in float32.
"""

from __future__ import annotations

from primcache.core import library
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32, HALVES, INT8
from primcache.core.formats import WeightFormat
from primcache.core.front import MOST_LOOPS
from primcache.core.operator import Candidate, Solution
from primcache.core.primitive import RUN_TIME
from primcache.core.steps import Matrix, Place, Product
from primcache.kernels import processor
from primcache.kernels.products import Rows


def _by_our_kernel(problem: Rows) -> Solution:
    rows, inner, columns, _, threads, *_ = problem.product
    rank, matrix = len(problem.result.shape), Matrix(problem.stored, columns, inner)
    is_sizeless, isa = rank <= MOST_LOOPS, processor.isa()
    rows = RUN_TIME if is_sizeless else rows
    # It reads operands at any alignment, so the plan need not know their sizes.
    step = Product(isa, threads, rows, matrix, Place(0), Place(1), problem.finish)
    return Solution(
        Steps(step),
        problem.stages_with(problem.source_stage),
        format=WeightFormat.of_matrix(matrix, threads, isa),
        is_sizeless=is_sizeless,
        axis=rank - 1,
        fixed_dims=1,
    )


def _is_ours_to_widen(problem: Rows) -> bool:
    stored, dtype = problem.stored, problem.result.dtype
    is_onednns = stored == dtype and library.runs(dtype)
    return problem.product.weights == "packed" and stored in HALVES and not is_onednns


CANDIDATES = (
    Candidate("primcache:int8", _by_our_kernel, lambda it: it.stored == INT8),
    Candidate("primcache:16-bit", _by_our_kernel, _is_ours_to_widen),
    Candidate(
        "primcache:product",
        _by_our_kernel,
        lambda it: it.of_model and it.stored == FLOAT32 and processor.multiplies_models(),
    ),
)
