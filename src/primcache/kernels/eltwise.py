"""Functions of one operand as oneDNN's eltwise, and the inputs on which that agrees with torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import LARGEST, SMALLEST_NORMAL
from primcache.core.errors import require
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, stage_unless_matching
from primcache.core.primitive import SERIAL_ELEMENTS, Algorithm, Primitive, threads_for
from primcache.core.steps import RESULT, Onednn
from primcache.kernels import quirks
from primcache.kernels.pointwise import Function, Pointwise
from primcache.kernels.quirks import FINITE, NO_NAN


class _Eltwise(NamedTuple):
    algorithm: Algorithm
    guard: Guard | None = None
    """None where the kernel agrees with torch on every input."""
    guard_unless_contiguous: Guard | None = None
    """Takes the place of `guard` on a single element, and on any layout but the contiguous one."""


def _leaky_relu(slope: float) -> _Eltwise:
    # A slope that is 0 in float32 makes it relu, where torch gives NaN for -inf.
    return _Eltwise(Algorithm("eltwise_relu", slope), FINITE if abs(slope) < 1e-37 else None)


def _elu(alpha: float) -> _Eltwise:
    require(abs(alpha) <= 16, "alpha above 16 magnifies oneDNN's rounding")
    return _Eltwise(Algorithm("eltwise_elu", alpha))


def _softplus(beta: float, threshold: float) -> _Eltwise:
    require(abs(beta) >= 0.5, "a small beta magnifies oneDNN's rounding")
    # oneDNN has no threshold. Past 17, the two branches agree to float32's precision.
    require(threshold >= 17, "oneDNN has no threshold below 17")
    # The range of beta * input in which both agree.
    low, high = (-LARGEST / 2, LARGEST / 2) if abs(beta) > 1 else (-math.inf, math.inf)
    if abs(beta) < 1:
        low = -16  # oneDNN's error grows with the distance from 0, and is then divided by beta
    if threshold > 88:
        high = 88  # eager's exponential overflows short of the threshold
    is_whole = math.isinf(low) and math.isinf(high)
    guard = None if is_whole else Guard(min(low / beta, high / beta), max(low / beta, high / beta))
    return _Eltwise(Algorithm("eltwise_soft_relu", beta), guard)


def _exp() -> _Eltwise:
    # Without fused multiply-add, oneDNN's range reduction is too coarse for large results.
    guard = Guard(high=16) if quirks.lacks_fused_multiply_add() else NO_NAN
    return _Eltwise(Algorithm("eltwise_exp"), guard)


_BY_FUNCTION: Mapping[str, _Eltwise | Callable[..., _Eltwise]] = {
    "relu": _Eltwise(Algorithm("eltwise_relu"), NO_NAN),
    "clip": lambda low, high: _Eltwise(Algorithm("eltwise_clip", low, high), NO_NAN),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    # The kernel overflows from half of float32's range on, and gives NaN for infinity. So does
    # eager, but only on contiguous tensors, which it hands to its own oneDNN.
    "gelu": _Eltwise(Algorithm("eltwise_gelu_erf"), None, Guard(high=LARGEST / 4)),
    "gelu_tanh": _Eltwise(Algorithm("eltwise_gelu_tanh")),
    "silu": _Eltwise(Algorithm("eltwise_swish", 1.0)),
    "mish": _Eltwise(Algorithm("eltwise_mish")),
    "sigmoid": _Eltwise(Algorithm("eltwise_logistic")),
    "tanh": _Eltwise(Algorithm("eltwise_tanh")),
    "softplus": _softplus,
    # Eager multiplies by up to 6 before it divides, and overflows there.
    "hardswish": _Eltwise(Algorithm("eltwise_hardswish", 1 / 6, 0.5), Guard(high=LARGEST / 8)),
    "hardsigmoid": _Eltwise(Algorithm("eltwise_hardsigmoid", 1 / 6, 0.5), NO_NAN),
    "exp": _exp,
    # oneDNN takes a subnormal number's exponent at face value.
    "log": _Eltwise(Algorithm("eltwise_log"), Guard(tiny=SMALLEST_NORMAL)),
    "sqrt": _Eltwise(Algorithm("eltwise_sqrt")),
    "abs": _Eltwise(Algorithm("eltwise_abs")),
}


def _eltwise(function: Function) -> _Eltwise:
    row = _BY_FUNCTION[function.name]
    return row(*function.parameters) if callable(row) else row


def algorithm_of(function: Function) -> Algorithm:
    return _eltwise(function).algorithm


def _by_onednn(problem: Pointwise) -> Solution:
    (source,), result = problem.operands, problem.result
    assert isinstance(source, Meta)
    algorithm, guard, other_guard = _eltwise(problem.function)
    if source.numel == 1 or not source.is_dense_in(range(len(source.shape))):
        guard = other_guard or guard
    steps, flat = Steps(), Meta.dense((source.numel,), result.dtype)
    threads = threads_for(source.numel, problem.threads, SERIAL_ELEMENTS)
    eltwise, place = (
        Primitive("eltwise", threads, flat, flat, algorithm=algorithm),
        steps.slot(0, flat),
    )
    steps.add(Onednn(eltwise, place, steps.slot(RESULT.slot, flat)))
    steps.guard(place, flat, guard)
    stage = stage_unless_matching(source, result)
    return Solution(steps, (stage,), overwrites=() if stage else (0,))


ONEDNN = Candidate("onednn", _by_onednn)
