"""How an operator of two broadcast operands runs as oneDNN's binary primitive."""

from __future__ import annotations

from typing import NamedTuple

import torch

from primcache.ops import arguments
from primcache.ops.arguments import require
from primcache.ops.unary import SERIAL_BELOW
from primcache.runtime import library, native
from primcache.runtime.layout import Meta, broadcast_shape, coalesce, elementwise_result
from primcache.runtime.operator import Lowering, Number, Operand, Stage
from primcache.runtime.program import NUMBER, RESULT, Algorithm, Guard, Problem, Program

_MOST_DIMENSIONS = 5


class Arithmetic(NamedTuple):
    algorithm: str
    commutes: bool = False
    scale: float = 1.0
    """Of the second operand."""
    guards: tuple[Guard | None, Guard | None] = (None, None)
    promotes_integers: bool = False
    widens_scalar: bool = False
    """Whether torch reads a one-element second operand in float32 when the result is narrower."""
    slower: bool = False


class _Binary(NamedTuple):
    arithmetic: Arithmetic
    full: Meta
    second: Meta
    swapped: bool
    second_is_number: bool
    threads: int

    def problem(self) -> Problem:
        algorithm, scale = Algorithm(self.arithmetic.algorithm), self.arithmetic.scale
        full = self.full
        return Problem(
            "binary", self.threads, full, full, self.second, algorithm=algorithm, scale=scale
        )

    def program(self) -> Program:
        program = Program()
        first = program.slot(int(self.swapped), self.full)
        second = (
            NUMBER if self.second_is_number else program.slot(int(not self.swapped), self.second)
        )
        program.run(self.problem(), first, program.slot(RESULT.slot, self.full), second)
        program.guard(first, self.full, self.arithmetic.guards[0])
        program.guard(second, self.second, self.arithmetic.guards[1])
        return program


def result_of(first: Operand, second: Operand, promotes_integers: bool) -> Meta:
    """The shape, strides and dtype that eager gives."""
    require(isinstance(first, Meta) or isinstance(second, Meta), "neither operand is a tensor")
    dtype = torch.result_type(_stand_in(first), _stand_in(second))
    if promotes_integers and arguments.is_exact(dtype):
        dtype = torch.get_default_dtype()
    arguments.require_floating(dtype)
    metas = [_converted(operand, dtype) for operand in (first, second)]
    shape = broadcast_shape(metas[0].shape, metas[1].shape)
    require(shape is not None, "the shapes don't broadcast")
    assert shape is not None
    return elementwise_result(shape, dtype, metas)


def _stand_in(operand: Operand) -> torch.Tensor | float:
    if isinstance(operand, Number):
        return operand.kind(1)  # type: ignore[no-any-return]
    meta = arguments.tensor(operand)
    if not arguments.is_exact(meta.dtype):
        arguments.require_floating(meta.dtype)
    return Meta.dense((1,) if meta.shape else (), meta.dtype).empty()


def _converted(operand: Operand, dtype: torch.dtype) -> Meta:
    """An operand as eager sees it when it lays out the result: after any conversion."""
    if not isinstance(operand, Meta):
        return Meta((), (), dtype)
    return operand if operand.dtype == dtype else Meta.dense(operand.shape, dtype, operand.order)


def lower(threads: int, first: Operand, second: Operand, arithmetic: Arithmetic) -> Lowering:
    """oneDNN wants a first source like the result, and a second that is dense in the same order."""
    result = result_of(first, second, arithmetic.promotes_integers)
    if not result.numel or not library.runs(result.dtype):
        return Lowering(result, None)
    threads = arguments.threads_for(result.numel, threads, SERIAL_BELOW)
    swapped = arithmetic.commutes and not _is_like(first, result) and _is_like(second, result)
    is_wide = arithmetic.widens_scalar and not swapped and _count(second) == 1
    if swapped:
        first, second = second, first

    shape = second.shape if isinstance(second, Meta) else ()
    shape = (1,) * (len(result.shape) - len(shape)) + shape
    is_number = isinstance(second, Number) and (is_wide or result.dtype == torch.float32)
    dtype = torch.float32 if is_wide else result.dtype
    for wanted in (Meta.dense(shape, dtype, result.order), result):
        sizes, steps = coalesce(result.shape, result.order, wanted.strides_in(result.shape))
        own_sizes = tuple(size if step else 1 for size, step in zip(sizes, steps, strict=True))
        full, partial = Meta.dense(sizes, result.dtype), Meta.dense(own_sizes, wanted.dtype)
        work = _Binary(arithmetic, full, partial, swapped, is_number, threads)
        is_simple = len(sizes) == 1
        if is_simple or (len(sizes) <= _MOST_DIMENSIONS and native.implementation(work.problem())):
            break

    stages = [
        None if _is_like(first, result) else Stage(result),
        None if is_number or _is_like(second, wanted) else Stage(wanted),
    ]
    return Lowering(
        result,
        work,
        tuple(stages[::-1] if swapped else stages),
        overwrites=None if stages[0] else int(swapped),
        family=tuple(map(bool, steps)),
        slower=any(stages) or not is_simple or arithmetic.scale != 1 or arithmetic.slower,
    )


def _count(operand: Operand) -> int:
    return operand.numel if isinstance(operand, Meta) else 1


def _is_like(operand: Operand, wanted: Meta) -> bool:
    """Whether an operand is `wanted`, but for leading dimensions of size 1."""
    if not isinstance(operand, Meta):
        return False
    missing = (1,) * (len(wanted.shape) - len(operand.shape))
    return Meta(missing + operand.shape, missing + operand.strides, operand.dtype).matches(wanted)
