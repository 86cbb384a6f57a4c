"""Rows times an int8 weight, by oneDNN's product between our own rounding and rescaling.

This is for AMX. The sums are exact, so the bits are those of our own product. A new row count
builds no kernel beyond the fixed set of tiles.
"""

from __future__ import annotations

from primcache.core import native
from primcache.core.collector import Steps
from primcache.core.dtypes import INT8, INT32, UINT8
from primcache.core.errors import require
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution
from primcache.core.steps import ABSENT, Matrix, Place, Quantize, Rescale
from primcache.kernels.epilogue import Epilogue
from primcache.kernels.products import Rows

_SCALE_BYTES = 8
"""What `Quantize` writes for each row."""


def _solve(problem: Rows) -> Solution:
    rows, inner, columns, dtype, threads, *_ = problem.product
    require(inner < 2**16, "the sums could overflow oneDNN's 32 bits")
    steps, matrix = Steps(), Matrix(INT8, columns, inner)
    product = problem.product._replace(
        inner=native.rotated_size(inner), dtype=INT32, factors=(UINT8, INT8), epilogue=Epilogue()
    )
    chosen = product.format()
    assert chosen is not None
    format = WeightFormat.of_matrix(matrix, threads)._replace(chosen_for=chosen.chosen_for)

    values, scales = steps.scratch(rows * product.inner), steps.scratch(rows * _SCALE_BYTES)
    sums, tail = steps.scratch(rows * columns * INT32.itemsize), Place(1, format.laid_out_bytes)
    source = steps.slot(0, Meta.dense((rows, inner), dtype))
    steps.add(Quantize(rows, inner, dtype, source, values, scales))
    product.add_steps(steps, values, sums, ABSENT)
    steps.add(Rescale(rows, matrix, sums, scales, tail, problem.finish))
    return Solution(steps, problem.stages_with(problem.source_stage), format=format)


BETWEEN_OUR_ENDS = Candidate("primcache:int8-onednn", _solve)
