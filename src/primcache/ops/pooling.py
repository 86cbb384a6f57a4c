"""Max pooling for the compile backend, which then need not leave a chain of convolutions.

It has no public function and no gradient. `fits` says which calls it takes.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.ops import arguments
from primcache.ops.arguments import LARGEST, require
from primcache.ops.unary import SERIAL_BELOW
from primcache.runtime.layout import Dims, Meta, channels_last_order
from primcache.runtime.operator import NO_GRADIENT, Lowering, Operand, Operator
from primcache.runtime.program import RESULT, Guard, Problem, Program

# oneDNN drops a NaN, and starts each maximum from the lowest finite number.
_GUARD = Guard(low=-LARGEST)


class _MaxPool(NamedTuple):
    problem: Problem

    def program(self) -> Program:
        program, problem = Program(), self.problem
        source = program.slot(0, problem.source)
        program.run(problem, source, program.slot(RESULT.slot, problem.result))
        program.guard(source, problem.source, _GUARD)
        return program


def fits(input: Tensor) -> bool:
    """Whether a tensor is float32, and channels-last beyond doubt."""
    is_last = input.is_contiguous(memory_format=torch.channels_last)
    return is_last and not input.is_contiguous() and input.dtype == torch.float32


def _lower(threads: int, input: Operand, window: Dims, stride: Dims, padding: Dims) -> Lowering:
    shape, order = arguments.tensor(input).shape, channels_last_order(4)
    parts = zip(shape[2:], window, stride, padding, strict=True)
    sizes = tuple((size + 2 * pad - reach) // step + 1 for size, reach, step, pad in parts)
    require(min(sizes) > 0, "the window is larger than the input")
    source, result = (Meta.dense(each, torch.float32, order) for each in (shape, shape[:2] + sizes))
    problem = Problem(
        "max_pool",
        arguments.threads_for(source.numel, threads, SERIAL_BELOW),
        source,
        result,
        window=window,
        strides=stride,
        dilations=(1, 1),
        pad_before=padding,
        pad_after=padding,
    )
    return Lowering(result, _MaxPool(problem), family=shape[1])


MAX_POOL = Operator(
    name="max_pool2d",
    family="dense",
    operands=("input",),
    attributes={"kernel_size": "SymInt[]", "stride": "SymInt[]", "padding": "SymInt[]"},
    reference=F.max_pool2d,
    lower=_lower,
    gradient=NO_GRADIENT,
)
