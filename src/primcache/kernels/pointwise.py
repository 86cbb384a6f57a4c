"""Functions of one operand or two, element by element."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32, DType
from primcache.core.errors import require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Number, Solution, Stage
from primcache.core.steps import NUMBER, RESULT, Typed


class Function(NamedTuple):
    """By its name in ``native/kernels/rows/pointwise.cpp``."""

    name: str
    parameters: tuple[float, ...] = ()


class Pointwise(NamedTuple):
    function: Function
    operands: tuple[Meta | Number, ...]
    result: Meta
    threads: int

    @property
    def family(self) -> object:
        """Along which dimensions each operand is repeated."""
        shape = self.result.shape
        return [
            isinstance(each, Meta) and each.shape != shape and [size == 1 for size in each.shape]
            for each in self.operands
        ]

    def dtype_of(self, index: int) -> DType:
        """What torch converts an operand to. It leaves a single factor or divisor in float32."""
        operand = self.operands[index]
        is_single = not isinstance(operand, Meta) or operand.numel == 1
        is_wide = index == 1 and is_single and self.function.name in ("mul", "div")
        return FLOAT32 if is_wide else self.result.dtype


def _by_our_kernel(problem: Pointwise) -> Solution:
    require(len(problem.result.shape) <= MOST_LOOPS, "too many dimensions")
    operands = [Typed(), Typed()]
    stages: list[Stage | None] = [None] * len(problem.operands)
    for slot, operand in enumerate(problem.operands):
        dtype = problem.dtype_of(slot)
        if not isinstance(operand, Meta):
            operands[slot] = Typed(NUMBER.slot, dtype)
        elif dtype.holds(operand.dtype):
            operands[slot] = Typed(slot, operand.dtype)
        else:
            operands[slot] = Typed(slot, dtype)
            stages[slot] = Stage(Meta.dense(operand.shape, dtype, operand.order))
    first, second = operands
    result = Typed(RESULT.slot, problem.result.dtype)
    step = steps.Pointwise(*problem.function, first, second, result)
    return Solution(
        Steps(step), tuple(stages), overwrites=(0, 1), is_sizeless=True, writes_any_strides=True
    )


OURS = Candidate("primcache:pointwise", _by_our_kernel)
