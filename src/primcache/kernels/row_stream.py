"""A model's large linear layers on a single row, as in decoding, by a loop of primcache's own.

Such a product only waits for its weight to arrive from memory, and each of oneDNN's kernels fetches
it more slowly than MKL's for Intel's processors, which eager uses there.
"""

from __future__ import annotations

from primcache.core import native
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution
from primcache.core.steps import RESULT, Stream
from primcache.kernels import processor
from primcache.kernels.products import Rows

_LEAST_WEIGHTS = 2**18
"""Fewer fit a core's own cache."""

_WIDTHS = (16, 24, 32, 48, 64)
"""Of the blocks of columns that the native layer has a loop for."""


def _blocks(problem: Rows) -> Meta | None:
    """The packed weight as the loop reads it, if it takes this product."""
    product = problem.product
    is_large_row = product.rows == 1 and product.inner * product.columns >= _LEAST_WEIGHTS
    is_plain = problem.stored == product.dtype == FLOAT32
    format = product.format() if problem.of_model and is_large_row and is_plain else None
    blocks = format and format.chosen_for and native.choose(format.chosen_for).column_blocks()
    # With a block for only some of the threads, oneDNN is better: it splits the sums too.
    suits = blocks and blocks.shape[-1] in _WIDTHS and blocks.shape[0] >= product.threads
    return blocks if suits else None


def _solve(problem: Rows) -> Solution:
    product, blocks, steps = problem.product, _blocks(problem), Steps()
    assert blocks is not None
    epilogue, result = product.epilogue, Meta.dense((product.columns,), product.dtype)
    steps.add(
        Stream(
            processor.isa(proven="avx512"),
            product.threads,
            blocks,
            product.columns,
            steps.slot(0, Meta.dense((product.inner,), product.dtype)),
            steps.slot(RESULT.slot, result),
            steps.slot(1, blocks),
            steps.slot(2, result if epilogue.has_bias else None),
            steps.slot(3, result if epilogue.has_residual else None),
        )
    )
    if epilogue.activation.name:
        threads = processor.threads_for(product.columns, product.threads, processor.SERIAL_ELEMENTS)
        epilogue.activate(steps, RESULT, result, threads)
        epilogue.watch(steps)
    return Solution(steps, problem.stages_with(problem.source_stage), format=product.format())


STREAM = Candidate("primcache:stream", _solve, _blocks)
