"""Matrix products: rows times one matrix, and a stack of matrices times another."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from primcache.core.collector import Steps
from primcache.core.errors import require
from primcache.core.layout import Meta
from primcache.core.operator import (
    Candidate,
    Packed,
    Solution,
    Stage,
    stage_unless_matching,
    stored_dtype,
)
from primcache.core.primitive import SERIAL_MULTIPLICATIONS, Primitive, threads_for
from primcache.core.steps import RESULT, Finish, Onednn, Place
from primcache.kernels import quirks
from primcache.kernels.pointwise import Function
from primcache.kernels.row_product import RowProduct, WeightForm


class Rows(NamedTuple):
    product: RowProduct
    source: Meta
    result: Meta
    stages: tuple[Stage | None, ...]
    """Of every operand but the source."""
    family: Hashable = None
    weight: Packed | None = None
    activation: Function = Function("")

    @property
    def threads(self) -> int:
        return self.product.threads

    @property
    def finish(self) -> Finish:
        return self.product.epilogue.finish(self.product.dtype, self.activation)

    def stages_with(self, source: Stage | None) -> tuple[Stage | None, ...]:
        slot = self.product.slots[0]
        return *self.stages[:slot], source, *self.stages[slot + 1 :]

    @property
    def source_stage(self) -> Stage | None:
        return stage_unless_matching(self.source, Meta.dense(self.source.shape, self.source.dtype))


class Stacks(NamedTuple):
    """Both operands are broadcast to the result's stack."""

    first: Meta
    second: Meta
    result: Meta
    threads: int

    @property
    def family(self) -> None:
        return None


def weight_form(matrix: Meta) -> tuple[WeightForm, Stage | None]:
    """How oneDNN reads the last two dimensions, inner by columns, and any copy that it needs."""
    rank = len(matrix.shape)
    order = list(range(rank))
    by_column = rank > 1 and min(matrix.shape[-2:]) > 1 and matrix.strides[-2] < matrix.strides[-1]
    if by_column:
        order[-2:] = rank - 1, rank - 2
    stage = stage_unless_matching(matrix, Meta.dense(matrix.shape, matrix.dtype, order))
    return "by column" if by_column else "by row", stage


def _rows_by_onednn(problem: Rows) -> Solution:
    stored = stored_dtype(problem)
    require(stored == problem.result.dtype, f"oneDNN alone has no {stored} product here")
    source, stage, format = problem.source, problem.source_stage, problem.product.format()
    as_it_lies = None
    if stage and len(source.shape) == 2 and source.is_dense_in((1, 0)) and not format:
        as_it_lies = problem.product._replace(source_by_column=True).shape_free()
    product = as_it_lies or problem.product.shape_free()
    assert product is not None

    steps = Steps()
    source_slot, _, _, residual_slot = product.slots
    rows = Meta.dense((product.rows, product.inner), product.dtype)
    result = Meta.dense((product.rows, product.columns), product.dtype)
    quirks.guard_odd_sum(steps, Place(source_slot), rows, product.inner)
    product.add_steps(
        steps,
        steps.slot(source_slot, rows),
        steps.slot(RESULT.slot, result),
        steps.slot(residual_slot, result if product.epilogue.has_residual else None),
    )
    return Solution(steps, problem.stages_with(None if as_it_lies else stage), format=format)


def _stacks_by_onednn(problem: Stacks) -> Solution:
    """Both operands become dense: before 3.13, oneDNN mishandles gaps between matrices."""
    first, second, result, threads = problem
    (rows, inner), columns, dtype = first.shape[-2:], second.shape[-1], result.dtype
    count = result.numel // (rows * columns)
    form, second_stage = weight_form(second)
    matmul = Primitive(
        "matmul",
        threads_for(result.numel * inner, threads, SERIAL_MULTIPLICATIONS),
        Meta.dense((count, rows, inner), dtype),
        Meta.dense((count, rows, columns), dtype),
        Meta.dense((count, inner, columns), dtype, (0, 2, 1) if form == "by column" else None),
    )
    steps = Steps()
    source, weights = steps.slot(0, matmul.source), steps.slot(1, matmul.weights)
    steps.add(Onednn(matmul, source, steps.slot(RESULT.slot, matmul.result), weights))
    quirks.guard_odd_sum(steps, source, matmul.source, inner)
    return Solution(
        steps, (stage_unless_matching(first, Meta.dense(first.shape, dtype)), second_stage)
    )


def _by_onednn(problem: Rows | Stacks) -> Solution:
    return _rows_by_onednn(problem) if isinstance(problem, Rows) else _stacks_by_onednn(problem)


ONEDNN = Candidate("onednn", _by_onednn)
