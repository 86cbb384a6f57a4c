"""Rows times an int8 or bfloat16 weight, by oneDNN's product between conversions of our own.

This is for processors with instructions for those types. A new row count builds no kernel beyond
the fixed set of tiles.
"""

from __future__ import annotations

from primcache.core import library, native, settings
from primcache.core.collector import Steps
from primcache.core.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution
from primcache.core.steps import (
    ABSENT,
    RESULT,
    Convert,
    Finish,
    Matrix,
    Place,
    Quantize,
    Rescale,
)
from primcache.kernels import processor, quirks
from primcache.kernels.epilogue import Epilogue
from primcache.kernels.products import Rows

_SCALE_BYTES = 8
"""What `Quantize` writes for each row."""


def has_faster_instructions(*features: str) -> bool:
    """Whether oneDNN has such instructions here, and ``max_isa`` asks for unproven code."""
    onednn = library.loaded()
    is_asked = settings.process.max_isa == "avx512"
    return is_asked and onednn is not None and any(name in onednn.isa for name in features)


def _source(problem: Rows, steps: Steps) -> Place:
    rows, inner, _, dtype, *_ = problem.product
    return steps.slot(0, Meta.dense((rows, inner), dtype))


def _finish(problem: Rows, steps: Steps) -> Finish:
    """Declares its operands, so that a misaligned one goes through a copy."""
    rows, _, columns, dtype, *_ = problem.product
    result, epilogue = Meta.dense((rows, columns), dtype), problem.product.epilogue
    steps.slot(RESULT.slot, result)
    steps.slot(2, Meta.dense((columns,), dtype) if epilogue.has_bias else None)
    steps.slot(3, result if epilogue.has_residual else None)
    return problem.finish


def _int8_by_onednn(problem: Rows) -> Solution:
    rows, inner, columns, dtype, threads, *_ = problem.product
    steps, matrix, isa = Steps(), Matrix(INT8, columns, inner, is_plain=True), processor.isa()
    product = problem.product._replace(
        inner=native.rotated_size(inner), dtype=INT32, factors=(UINT8, INT8), epilogue=Epilogue()
    )
    chosen = product.format()
    assert chosen is not None
    format = WeightFormat.of_matrix(matrix, threads, isa)._replace(chosen_for=chosen.chosen_for)

    values, scales = steps.scratch(rows * product.inner), steps.scratch(rows * _SCALE_BYTES)
    sums, tail = steps.scratch(rows * columns * INT32.itemsize), Place(1, format.laid_out_bytes)
    steps.add(Quantize(isa, threads, rows, inner, dtype, _source(problem, steps), values, scales))
    product.add_steps(steps, values, sums, ABSENT)
    steps.add(Rescale(isa, threads, rows, matrix, sums, scales, tail, _finish(problem, steps)))
    return Solution(steps, problem.stages_with(problem.source_stage), format=format)


def _bfloat16_by_onednn(problem: Rows) -> Solution:
    """float32 rows are rounded to bfloat16 too. The sums, and all after them, are float32."""
    product, steps = problem.product._replace(factors=(BFLOAT16, BFLOAT16)), Steps()
    source, finish = _source(problem, steps), _finish(problem, steps)
    narrow = Meta.dense((product.rows, product.inner), BFLOAT16)
    rounded, isa = steps.scratch(narrow.span), processor.isa()
    steps.add(Convert(isa, product.threads, source, FLOAT32, rounded, BFLOAT16, narrow.numel))
    quirks.guard_odd_sum(steps, rounded, narrow, product.inner)
    product.add_steps(steps, rounded, finish.result, finish.residual)
    return Solution(steps, problem.stages_with(problem.source_stage), format=product.format())


CANDIDATES = (
    Candidate(
        "primcache:int8-onednn",
        _int8_by_onednn,
        # Longer sums could overflow oneDNN's 32 bits.
        lambda it: (
            it.stored == INT8
            and it.product.inner < 2**16
            and has_faster_instructions("vnni", "bf16", "fp16", "amx", "avx10")
        ),
    ),
    Candidate(
        "primcache:bfloat16-onednn",
        _bfloat16_by_onednn,
        lambda it: (
            (it.stored, it.result.dtype) == (BFLOAT16, FLOAT32)
            and has_faster_instructions("bf16", "fp16", "amx", "avx10")
        ),
    ),
)
