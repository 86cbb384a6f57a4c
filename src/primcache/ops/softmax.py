"""softmax and log_softmax."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from primcache.ops import arguments
from primcache.ops.arguments import LARGEST, integer, require
from primcache.runtime import library, native
from primcache.runtime.layout import Meta
from primcache.runtime.operator import Gradient, Lowering, Operand, Operator, Saved
from primcache.runtime.program import RESULT, Algorithm, Guard, Problem, Program
from primcache.runtime.shortcut import call

# For a row with NaN or +inf, oneDNN gives one NaN and zeros, where torch gives all NaN.
_GUARD = Guard(high=LARGEST, flagged=True)
_SERIAL_BELOW = 4096


class _Softmax(NamedTuple):
    algorithm: str
    data: Meta
    """Rows by axis, or outer by axis by inner."""
    threads: int

    def problem(self) -> Problem:
        algorithm = Algorithm(self.algorithm)
        return Problem("softmax", self.threads, self.data, self.data, algorithm=algorithm)

    def program(self) -> Program:
        program = Program()
        source = program.slot(0, self.data)
        program.run(self.problem(), source, program.slot(RESULT.slot, self.data))
        program.guard(source, self.data, _GUARD)
        return program


def _lower(algorithm: str, threads: int, operand: Operand, dim: int, dtype: object) -> Lowering:
    source = arguments.tensor(operand)
    dtype = source.dtype if dtype is None else dtype
    require(isinstance(dtype, torch.dtype), "dtype is no torch.dtype")
    assert isinstance(dtype, torch.dtype)
    arguments.require_floating(dtype)
    shape = source.shape or (1,)
    require(-len(shape) <= dim < len(shape), "dim is out of range")
    dim %= len(shape)
    result = Meta.dense(source.shape, dtype)
    outer, size, inner = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    threads = arguments.threads_for(source.numel, threads, _SERIAL_BELOW)

    work = _Softmax(algorithm, Meta.dense((outer * inner, size), dtype), threads)
    if inner != 1 and size != 1 and source.numel and library.runs(dtype):
        middle = _Softmax(algorithm, Meta.dense((outer, size, inner), dtype), threads)
        if not native.implementation(middle.problem()):
            order = [*(other for other in range(len(shape)) if other != dim), dim]
            moved = Meta.dense(shape, dtype, order)
            stage = arguments.stage_unless_matching(source, moved)
            return Lowering(result, work, (stage,), computed=moved, family=dim, slower=True)
        work = middle
    stage = arguments.stage_unless_matching(source, result)
    slower = algorithm == "softmax_log" and inner == 1 and library.has_avx512()
    return Lowering(result, work, (stage,), overwrites=None if stage else 0, slower=slower)


def _operator(name: str, algorithm: str) -> Operator:
    backward = getattr(torch.ops.aten, f"_{name}_backward_data")
    function = getattr(torch, name)

    def formula(gradient: Tensor, saved: Saved) -> tuple[Tensor]:
        return (backward(gradient, saved.result, saved.attributes[0], saved.result.dtype),)

    def reference(input: Tensor, dim: int, dtype: torch.dtype | None, **out: Tensor) -> Tensor:
        return function(input, dim, dtype=dtype, **out)  # type: ignore[no-any-return]

    return Operator(
        name=name,
        family="softmax",
        operands=("input",),
        attributes={"dim": "int", "dtype": "ScalarType?"},
        reference=reference,
        lower=partial(_lower, algorithm),
        gradient=Gradient(formula, reads_result=True),
        into=reference,
        casts_result=False,
    )


SOFTMAX = _operator("softmax", "softmax_accurate")
LOG_SOFTMAX = _operator("log_softmax", "softmax_log")
OPERATORS = (SOFTMAX, LOG_SOFTMAX)


def softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """``torch.softmax``, over the last dimension by default. `dtype` casts the input first."""
    return call(SOFTMAX, (input,), (dim if type(dim) is int else integer("dim", dim), dtype), out)


def softmax_(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`softmax`, written over its input."""
    return call(SOFTMAX, (input,), (integer("dim", dim), dtype), input, True)


def log_softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, out: Tensor | None = None
) -> Tensor:
    """``torch.log_softmax``, over the last dimension by default. `dtype` casts the input first."""
    return call(LOG_SOFTMAX, (input,), (integer("dim", dim), dtype), out)


def log_softmax_(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`log_softmax`, written over its input."""
    return call(LOG_SOFTMAX, (input,), (integer("dim", dim), dtype), input, True)
