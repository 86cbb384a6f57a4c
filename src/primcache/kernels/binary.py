"""Functions of two broadcast operands as oneDNN's binary primitive."""

from __future__ import annotations

from primcache.core import native
from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Meta, coalesce
from primcache.core.operator import Candidate, Number, Operand, Solution, Stage
from primcache.core.primitive import SERIAL_ELEMENTS, Algorithm, Primitive, threads_for
from primcache.core.steps import NUMBER, RESULT, Onednn
from primcache.kernels.pointwise import Function, Pointwise
from primcache.kernels.quirks import NO_NAN

_MOST_DIMENSIONS = 5
_COMMUTING = (Function("add", (1.0,)), Function("mul"), Function("maximum"), Function("minimum"))

# torch rounds input + alpha * other once, and oneDNN twice. Below this size of the product, the
# extra rounding stays within float32's absolute tolerance even if the sum cancels.
_LARGEST_SCALED = 128.0


def _guards(name: str, scale: float) -> tuple[Guard | None, Guard | None]:
    if name in ("maximum", "minimum"):
        return NO_NAN, NO_NAN
    bound = _LARGEST_SCALED / max(abs(scale), 1e-30)
    return None, None if scale == 1 else Guard(-bound, bound)


def _by_onednn(problem: Pointwise) -> Solution:
    """oneDNN wants a first source like the result, and a second that is dense in the same order."""
    function, (first, second), result, threads = problem
    threads = threads_for(result.numel, threads, SERIAL_ELEMENTS)
    algorithm, (scale,) = Algorithm(f"binary_{function.name[:3]}"), function.parameters or (1.0,)
    swapped = function in _COMMUTING and not _is_like(first, result) and _is_like(second, result)
    if swapped:
        first, second = second, first
    dtype = problem.dtype_of(int(not swapped))

    shape = second.shape if isinstance(second, Meta) else ()
    shape = (1,) * (len(result.shape) - len(shape)) + shape
    for wanted in (Meta.dense(shape, dtype, result.order), result):
        sizes, strides = coalesce(result.shape, result.order, wanted.strides_in(result.shape))
        own_sizes = tuple(size if step else 1 for size, step in zip(sizes, strides, strict=True))
        full, partial = Meta.dense(sizes, result.dtype), Meta.dense(own_sizes, wanted.dtype)
        binary = Primitive("binary", threads, full, full, partial, algorithm=algorithm, scale=scale)
        if len(sizes) == 1 or (len(sizes) <= _MOST_DIMENSIONS and native.implementation(binary)):
            break

    steps = Steps()
    is_number = isinstance(second, Number) and dtype == FLOAT32
    places = (
        steps.slot(int(swapped), full),
        NUMBER if is_number else steps.slot(int(not swapped), partial),
    )
    steps.add(Onednn(binary, places[0], steps.slot(RESULT.slot, full), places[1]))
    for place, meta, guard in zip(
        places, (full, partial), _guards(function.name, scale), strict=True
    ):
        steps.guard(place, meta, guard)
    stages = (
        None if _is_like(first, result) else Stage(result),
        None if is_number or _is_like(second, wanted) else Stage(wanted),
    )
    overwrites = () if stages[0] else (int(swapped),)
    return Solution(steps, stages[::-1] if swapped else stages, overwrites=overwrites)


def _is_like(operand: Operand, wanted: Meta) -> bool:
    """Whether an operand is `wanted`, but for leading dimensions of size 1."""
    if not isinstance(operand, Meta):
        return False
    missing = (1,) * (len(wanted.shape) - len(operand.shape))
    return Meta(missing + operand.shape, missing + operand.strides, operand.dtype).matches(wanted)


ONEDNN = Candidate("onednn", _by_onednn)
