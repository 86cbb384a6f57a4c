"""add, sub, mul, div, maximum and minimum."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from primcache.core.dtypes import BOOL, DType
from primcache.core.errors import require
from primcache.core.layout import Meta, broadcast_shape, elementwise_result
from primcache.core.operator import Gradient, Number, Operand, Operator, Saved
from primcache.kernels import routing
from primcache.kernels.pointwise import Function, Pointwise
from primcache.ops import arguments
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call
from primcache.pytorch.tensors import torch_dtype

Gradients = tuple[Tensor | None, Tensor | None]


def _problem(function: Function, threads: int, first: Operand, second: Operand) -> Pointwise:
    operands = tuple(
        each if isinstance(each, Number) else arguments.tensor(each) for each in (first, second)
    )
    require(isinstance(first, Meta) or isinstance(second, Meta), "neither operand is a tensor")
    dtype = arguments.promoted(first, second)
    if function.name == "div" and arguments.is_exact(dtype):
        dtype = arguments.default_dtype()
    arguments.require_floating(dtype)
    metas = [_converted(operand, dtype) for operand in operands]
    shape = broadcast_shape(metas[0].shape, metas[1].shape)
    require(shape is not None, "the shapes don't broadcast")
    assert shape is not None
    return Pointwise(function, operands, elementwise_result(shape, dtype, metas), threads)


def _converted(operand: Operand, dtype: DType) -> Meta:
    """An operand as eager sees it when it lays out the result: after any conversion."""
    if not isinstance(operand, Meta):
        return Meta((), (), dtype)
    return operand if operand.dtype == dtype else Meta.dense(operand.shape, dtype, operand.order)


def _sum(name: str, threads: int, first: Operand, second: Operand, alpha: Any) -> Pointwise:
    for operand in (first, second):
        is_bool = operand == Number(bool) or getattr(operand, "dtype", None) == BOOL
        require(name == "add" or not is_bool, "torch subtracts no booleans")
    require(arguments.is_real(alpha), "alpha is no finite real number")
    # In 16 bits, torch's vector and scalar loops round differently, so float64 is the one to match.
    scale = arguments.canonical(float(np.float32(alpha)))
    problem = _problem(Function(name, (scale,)), threads, first, second)
    largest = torch.finfo(torch_dtype(problem.result.dtype)).max
    require(abs(alpha) <= largest, "alpha overflows the dtype")
    return problem


def _quotient(threads: int, first: Operand, second: Operand, rounding_mode: object) -> Pointwise:
    require(rounding_mode is None, "no kernel rounds a quotient")
    return _problem(Function("div"), threads, first, second)


def _extreme(name: str, threads: int, first: Operand, second: Operand) -> Pointwise:
    return _problem(Function(name), threads, arguments.tensor(first), arguments.tensor(second))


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
    name: str, problem: Callable[..., Pointwise], gradient: Gradient, **attributes: str
) -> Operator:
    function = getattr(torch, name)
    keyword = next(iter(attributes), "")

    def with_keyword(input: Any, other: Any, value: Any) -> Any:
        # Even None selects torch's rounding division, which nested tensors lack.
        is_default = value is None or (keyword == "alpha" and type(value) is int and value == 1)
        return function(input, other, **{} if is_default else {keyword: value})

    return Operator(
        name=name,
        family="elementwise",
        operands=("input", "other"),
        attributes=attributes,
        reference=with_keyword if attributes else function,
        problem=problem,
        candidates=routing.of("binary"),
        gradient=gradient,
        overloads={} if name in ("maximum", "minimum") else {"Scalar": ("Tensor", "Scalar")},
    )


_BOTH = ((0, 1), (0, 1))
ADD = _binary("add", partial(_sum, "add"), Gradient(partial(_sum_backward, 1)), alpha="Scalar")
SUB = _binary("sub", partial(_sum, "sub"), Gradient(partial(_sum_backward, -1)), alpha="Scalar")
MUL = _binary("mul", partial(_problem, Function("mul")), Gradient(_mul_backward, ((1,), (0,))))
DIV = _binary("div", _quotient, Gradient(_div_backward, ((1,), (0, 1))), rounding_mode="str?")
MAXIMUM = _binary(
    "maximum", partial(_extreme, "maximum"), Gradient(partial(_extreme_backward, torch.lt), _BOTH)
)
MINIMUM = _binary(
    "minimum", partial(_extreme, "minimum"), Gradient(partial(_extreme_backward, torch.gt), _BOTH)
)
OPERATORS = (ADD, SUB, MUL, DIV, MAXIMUM, MINIMUM)


def _alpha(alpha: Any) -> tuple[Any]:
    """True equals 1 as part of a key, but torch refuses it; as a tensor it stands out."""
    if type(alpha) is int:
        return (alpha,)
    alpha = arguments.scalar("alpha", alpha)
    return (torch.tensor(alpha, device="cpu") if type(alpha) is bool else alpha,)


@overload
def add(
    input: Kind, other: Array | float, *, alpha: float = 1, out: Array | None = None
) -> Kind: ...
@overload
def add(input: float, other: Kind, *, alpha: float = 1, out: Array | None = None) -> Kind: ...
def add(
    input: Array | float, other: Array | float, *, alpha: float = 1, out: Array | None = None
) -> Any:
    """``torch.add``: ``input + alpha * other``."""
    return call(ADD, (input, other), _alpha(alpha), out)


def add_(input: Kind, other: Array | float, *, alpha: float = 1) -> Kind:
    """`add`, written over `input`."""
    return call(ADD, (input, other), _alpha(alpha), input, True)


@overload
def sub(
    input: Kind, other: Array | float, *, alpha: float = 1, out: Array | None = None
) -> Kind: ...
@overload
def sub(input: float, other: Kind, *, alpha: float = 1, out: Array | None = None) -> Kind: ...
def sub(
    input: Array | float, other: Array | float, *, alpha: float = 1, out: Array | None = None
) -> Any:
    """``torch.sub``: ``input - alpha * other``."""
    return call(SUB, (input, other), _alpha(alpha), out)


def sub_(input: Kind, other: Array | float, *, alpha: float = 1) -> Kind:
    """`sub`, written over `input`."""
    return call(SUB, (input, other), _alpha(alpha), input, True)


@overload
def mul(input: Kind, other: Array | float, *, out: Array | None = None) -> Kind: ...
@overload
def mul(input: float, other: Kind, *, out: Array | None = None) -> Kind: ...
def mul(input: Array | float, other: Array | float, *, out: Array | None = None) -> Any:
    """``torch.mul``."""
    return call(MUL, (input, other), (), out)


def mul_(input: Kind, other: Array | float) -> Kind:
    """`mul`, written over `input`."""
    return call(MUL, (input, other), (), input, True)


@overload
def div(
    input: Kind, other: Array | float, *, rounding_mode: str | None = None, out: Array | None = None
) -> Kind: ...
@overload
def div(
    input: float, other: Kind, *, rounding_mode: str | None = None, out: Array | None = None
) -> Kind: ...
def div(
    input: Array | float,
    other: Array | float,
    *,
    rounding_mode: str | None = None,
    out: Array | None = None,
) -> Any:
    """``torch.div``. With a `rounding_mode`, torch computes it."""
    return call(DIV, (input, other), (rounding_mode,), out)


def div_(input: Kind, other: Array | float, *, rounding_mode: str | None = None) -> Kind:
    """`div`, written over `input`."""
    return call(DIV, (input, other), (rounding_mode,), input, True)


def maximum(input: Kind, other: Array, *, out: Array | None = None) -> Kind:
    """``torch.maximum``: NaN in either operand gives NaN."""
    return call(MAXIMUM, (input, other), (), out)


def maximum_(input: Kind, other: Array) -> Kind:
    """`maximum`, written over `input`."""
    return call(MAXIMUM, (input, other), (), input, True)


def minimum(input: Kind, other: Array, *, out: Array | None = None) -> Kind:
    """``torch.minimum``: NaN in either operand gives NaN."""
    return call(MINIMUM, (input, other), (), out)


def minimum_(input: Kind, other: Array) -> Kind:
    """`minimum`, written over `input`."""
    return call(MINIMUM, (input, other), (), input, True)
