"""add, sub, mul, div, maximum and minimum."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from primcache.ops import arguments, broadcasting
from primcache.ops.arguments import require
from primcache.ops.broadcasting import Arithmetic
from primcache.runtime.layout import Meta
from primcache.runtime.operator import Gradient, Lowering, Number, Operand, Operator, Saved
from primcache.runtime.program import Guard
from primcache.runtime.shortcut import call

Gradients = tuple[Tensor | None, Tensor | None]

# torch rounds input + alpha * other once, and oneDNN twice. Below this size of the product, the
# extra rounding stays within float32's absolute tolerance even if the sum cancels.
_LARGEST_SCALED = 128.0


def _lower_sum(
    algorithm: str, threads: int, first: Operand, second: Operand, alpha: object
) -> Lowering:
    for operand in (first, second):
        is_bool = operand == Number(bool) or getattr(operand, "dtype", None) == torch.bool
        require(algorithm == "binary_add" or not is_bool, "torch subtracts no booleans")
    require(arguments.is_real(alpha), "alpha is no finite real number")
    assert isinstance(alpha, int | float)
    if alpha == 1:
        plain = Arithmetic(algorithm, commutes=algorithm == "binary_add")
        return broadcasting.lower(threads, first, second, plain)
    result = broadcasting.result_of(first, second, promotes_integers=False)
    require(abs(alpha) <= torch.finfo(result.dtype).max, "alpha overflows the dtype")
    # In 16 bits, torch's vector and scalar loops round differently, so float64 is the one to match.
    scale = arguments.canonical(torch.tensor(alpha, dtype=torch.float32, device="cpu").item())
    bound = _LARGEST_SCALED / max(abs(scale), 1e-30)
    scaled = Arithmetic(algorithm, scale=scale, guards=(None, Guard(-bound, bound)))
    return broadcasting.lower(threads, first, second, scaled)


def _lower_div(threads: int, first: Operand, second: Operand, rounding_mode: object) -> Lowering:
    if rounding_mode is None:
        true = Arithmetic("binary_div", promotes_integers=True, widens_scalar=True)
        return broadcasting.lower(threads, first, second, true)
    result = broadcasting.result_of(first, second, promotes_integers=False)
    return Lowering(result, None, refusal=("unimplemented", "oneDNN has no rounding division"))


def _lower_extreme(algorithm: str, threads: int, first: Operand, second: Operand) -> Lowering:
    require(isinstance(first, Meta) and isinstance(second, Meta), "an operand is no tensor")
    # The min and max instructions drop a NaN, but raise the invalid flag.
    guards = (Guard(flagged=True), Guard(flagged=True))
    extreme = Arithmetic(algorithm, commutes=True, guards=guards, slower=True)
    return broadcasting.lower(threads, first, second, extreme)


def _sum_backward(sign: int, gradient: Tensor, saved: Saved) -> Gradients:
    factor = sign * saved.attributes[0]
    return gradient, gradient * factor if saved.wanted[1] and factor != 1 else gradient


def _mul_backward(gradient: Tensor, saved: Saved) -> Gradients:
    first, second = saved.operands
    return (
        gradient * second if saved.wanted[0] else None,
        gradient * first if saved.wanted[1] else None,
    )


def _div_backward(gradient: Tensor, saved: Saved) -> Gradients:
    if saved.attributes[0] is not None:
        return torch.zeros_like(gradient), torch.zeros_like(gradient)
    first, second = saved.operands
    return (
        gradient / second if saved.wanted[0] else None,
        -gradient * (first / second / second) if saved.wanted[1] else None,
    )


def _extreme_backward(
    loses: Callable[[Tensor, Tensor], Tensor], gradient: Tensor, saved: Saved
) -> Gradients:
    first, second = saved.operands
    shared = torch.where(first == second, gradient / 2, gradient)
    return shared.masked_fill(loses(first, second), 0), shared.masked_fill(loses(second, first), 0)


def _binary(
    name: str, lower: Callable[..., Lowering], gradient: Gradient, **attributes: str
) -> Operator:
    function = getattr(torch, name)
    keyword = next(iter(attributes), "")

    def with_keyword(input: Any, other: Any, value: Any, **out: Tensor) -> Tensor:
        # Even None selects torch's rounding division, which nested tensors lack.
        if value is not None and not (keyword == "alpha" and type(value) is int and value == 1):
            out[keyword] = value
        return function(input, other, **out)  # type: ignore[no-any-return]

    reference = with_keyword if attributes else function
    operands = ("input", "other")
    return Operator(
        name, "elementwise", operands, attributes, reference, lower, gradient, reference
    )


_BOTH = ((0, 1), (0, 1))
ADD = _binary(
    "add", partial(_lower_sum, "binary_add"), Gradient(partial(_sum_backward, 1)), alpha="Scalar"
)
SUB = _binary(
    "sub", partial(_lower_sum, "binary_sub"), Gradient(partial(_sum_backward, -1)), alpha="Scalar"
)
MUL = _binary(
    "mul",
    partial(
        broadcasting.lower, arithmetic=Arithmetic("binary_mul", commutes=True, widens_scalar=True)
    ),
    Gradient(_mul_backward, reads=((1,), (0,))),
)
DIV = _binary(
    "div", _lower_div, Gradient(_div_backward, reads=((1,), (0, 1))), rounding_mode="str?"
)
MAXIMUM = _binary(
    "maximum",
    partial(_lower_extreme, "binary_max"),
    Gradient(partial(_extreme_backward, torch.lt), _BOTH),
)
MINIMUM = _binary(
    "minimum",
    partial(_lower_extreme, "binary_min"),
    Gradient(partial(_extreme_backward, torch.gt), _BOTH),
)
OPERATORS = (ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM)


def _alpha(alpha: Any) -> tuple[Any]:
    """True equals 1 as part of a key, but torch refuses it; as a tensor it stands out."""
    if type(alpha) is int:
        return (alpha,)
    alpha = arguments.scalar("alpha", alpha)
    return (torch.tensor(alpha, device="cpu") if type(alpha) is bool else alpha,)


def add(
    input: Tensor | float, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """``torch.add``: ``input + alpha * other``."""
    return call(ADD, (input, other), _alpha(alpha), out)


def add_(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """`add`, written over `input`."""
    return call(ADD, (input, other), _alpha(alpha), input, True)


def sub(
    input: Tensor | float, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """``torch.sub``: ``input - alpha * other``."""
    return call(SUB, (input, other), _alpha(alpha), out)


def sub_(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """`sub`, written over `input`."""
    return call(SUB, (input, other), _alpha(alpha), input, True)


def mul(input: Tensor | float, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """``torch.mul``."""
    return call(MUL, (input, other), (), out)


def mul_(input: Tensor, other: Tensor | float) -> Tensor:
    """`mul`, written over `input`."""
    return call(MUL, (input, other), (), input, True)


def div(
    input: Tensor | float,
    other: Tensor | float,
    *,
    rounding_mode: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.div``. With a `rounding_mode`, torch computes it."""
    return call(DIV, (input, other), (rounding_mode,), out)


def div_(input: Tensor, other: Tensor | float, *, rounding_mode: str | None = None) -> Tensor:
    """`div`, written over `input`."""
    return call(DIV, (input, other), (rounding_mode,), input, True)


def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``torch.maximum``: NaN in either operand gives NaN."""
    return call(MAXIMUM, (input, other), (), out)


def maximum_(input: Tensor, other: Tensor) -> Tensor:
    """`maximum`, written over `input`."""
    return call(MAXIMUM, (input, other), (), input, True)


def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """``torch.minimum``: NaN in either operand gives NaN."""
    return call(MINIMUM, (input, other), (), out)


def minimum_(input: Tensor, other: Tensor) -> Tensor:
    """`minimum`, written over `input`."""
    return call(MINIMUM, (input, other), (), input, True)
