"""The activations. Each guard lists the inputs on which oneDNN's kernel agrees with torch."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.ops.arguments import LARGEST, canonical, is_real, require, scalar
from primcache.ops.unary import (
    Eltwise,
    FunctionWithInplace,
    call_activation,
    function,
    function_with_inplace,
    inplace_function,
    unary,
)
from primcache.runtime.operator import Operator
from primcache.runtime.program import Algorithm, Guard
from primcache.runtime.shortcut import call

_aten = torch.ops.aten
_nn = torch._C._nn

# oneDNN clamps with min and max instructions, which drop a NaN but raise the invalid flag.
_NO_NAN = Guard(flagged=True)
_FINITE = Guard(-LARGEST, LARGEST)


def _clip(low: float, high: float) -> Eltwise:
    require(is_real(low) and is_real(high) and low <= high, "bounds that float32 can't order")
    return Eltwise(Algorithm("eltwise_clip", canonical(low), canonical(high)), _NO_NAN, "always")


def _hardtanh_into(input: Tensor, low: float, high: float, out: Tensor) -> object:
    if low > high:
        return out.copy_(F.hardtanh(input, low, high))
    return input.clamp_(low, high) if out is input else _nn.hardtanh(input, low, high, out=out)


def _leaky_relu(slope: float) -> Eltwise:
    require(is_real(slope), "a slope that is no finite number")
    # A slope that is 0 in float32 makes it relu, where torch gives NaN for -inf.
    guard = _FINITE if abs(slope) < 1e-37 else None
    return Eltwise(Algorithm("eltwise_relu", canonical(slope)), guard)


def _elu(alpha: float) -> Eltwise:
    require(is_real(alpha) and abs(alpha) <= 16, "alpha above 16 magnifies oneDNN's rounding")
    return Eltwise(Algorithm("eltwise_elu", canonical(alpha)))


def _gelu(approximate: str) -> Eltwise:
    require(approximate in ("none", "tanh"), "an unknown approximation")
    if approximate == "tanh":
        return Eltwise(Algorithm("eltwise_gelu_tanh"), slower="without avx512")
    # The kernel overflows from half of float32's range on, and gives NaN for infinity. So does
    # eager, but only on contiguous tensors, which it hands to its own oneDNN.
    return Eltwise(Algorithm("eltwise_gelu_erf"), guard_unless_contiguous=Guard(high=LARGEST / 4))


def _softplus(beta: float, threshold: float) -> Eltwise:
    require(is_real(beta) and abs(beta) >= 0.5, "a small beta magnifies oneDNN's rounding")
    # oneDNN has no threshold. Past 17, the two branches agree to float32's precision.
    require(is_real(threshold) and threshold >= 17, "oneDNN has no threshold below 17")
    # The range of beta * input in which both agree.
    low, high = (-LARGEST / 2, LARGEST / 2) if abs(beta) > 1 else (-math.inf, math.inf)
    if abs(beta) < 1:
        low = -16  # oneDNN's error grows with the distance from 0, and is then divided by beta
    if threshold > 88:
        high = 88  # eager's exponential overflows short of the threshold
    is_whole = math.isinf(low) and math.isinf(high)
    guard = None if is_whole else Guard(min(low / beta, high / beta), max(low / beta, high / beta))
    return Eltwise(Algorithm("eltwise_soft_relu", canonical(beta)), guard)


def _silu_backward(gradient: Tensor, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.silu_backward(gradient, input)  # type: ignore[no-any-return]
    gate = input.sigmoid()
    return gradient * gate * (1 + input * (1 - gate))


def _mish_backward(gradient: Tensor, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.mish_backward(gradient, input)  # type: ignore[no-any-return]
    gate = F.softplus(input).tanh()
    return gradient * (gate + input * input.sigmoid() * (1 - gate * gate))


RELU = unary(
    "relu",
    Eltwise(Algorithm("eltwise_relu"), _NO_NAN, "always"),
    torch.relu,
    lambda gradient, result: _aten.threshold_backward(gradient, result, 0),
    reads="result",
    into=lambda input, out: input.relu_() if out is input else torch.clamp_min(input, 0, out=out),
)
RELU6 = unary(
    "relu6",
    _clip(0, 6),
    F.relu6,
    lambda gradient, input: _aten.hardtanh_backward(gradient, input, 0, 6),
    into=lambda input, out: _hardtanh_into(input, 0, 6, out),
)
LEAKY_RELU = unary(
    "leaky_relu",
    _leaky_relu,
    F.leaky_relu,
    lambda gradient, input, slope: _aten.leaky_relu_backward(gradient, input, slope, False),
    into=_nn.leaky_relu,
    parameters={"negative_slope": "Scalar"},
)
ELU = unary(
    "elu",
    _elu,
    F.elu,
    lambda gradient, input, alpha: _aten.elu_backward(gradient, alpha, 1, 1, False, input),
    into=_nn.elu,
    parameters={"alpha": "Scalar"},
)
GELU: Operator = unary(
    "gelu",
    _gelu,
    lambda input, approximate, **out: F.gelu(input, approximate=approximate, **out),
    lambda gradient, input, form: _aten.gelu_backward(gradient, input, approximate=form),
    parameters={"approximate": "str"},
    casts_result=False,
)
SILU = unary(
    "silu",
    Eltwise(Algorithm("eltwise_swish", 1.0), slower="with avx512"),
    F.silu,
    _silu_backward,
    into=_nn.silu,
)
MISH: Operator = unary(
    "mish", Eltwise(Algorithm("eltwise_mish")), F.mish, _mish_backward, into=_nn.mish
)
SIGMOID = unary(
    "sigmoid",
    Eltwise(Algorithm("eltwise_logistic")),
    torch.sigmoid,
    _aten.sigmoid_backward,
    reads="result",
    promotes_integers=True,
)
TANH = unary(
    "tanh",
    Eltwise(Algorithm("eltwise_tanh"), slower="without avx512"),
    torch.tanh,
    _aten.tanh_backward,
    reads="result",
    promotes_integers=True,
)
SOFTPLUS = unary(
    "softplus",
    _softplus,
    F.softplus,
    _aten.softplus_backward,
    parameters={"beta": "Scalar", "threshold": "Scalar"},
    casts_result=False,
)
HARDSWISH = unary(
    "hardswish",
    # Eager multiplies by up to 6 before it divides, and overflows there.
    Eltwise(Algorithm("eltwise_hardswish", 1 / 6, 0.5), Guard(high=LARGEST / 8), "always"),
    F.hardswish,
    _aten.hardswish_backward,
    into=_nn.hardswish,
)
HARDSIGMOID = unary(
    "hardsigmoid",
    Eltwise(Algorithm("eltwise_hardsigmoid", 1 / 6, 0.5), _NO_NAN, "in place"),
    F.hardsigmoid,
    # torch's own hardsigmoid_backward has no derivative.
    lambda gradient, input: _aten.hardtanh_backward(gradient / 6, input, -3, 3),
    into=_nn.hardsigmoid,
)
HARDTANH = unary(
    "hardtanh",
    _clip,
    F.hardtanh,
    _aten.hardtanh_backward,
    into=_hardtanh_into,
    parameters={"min_val": "Scalar", "max_val": "Scalar"},
)
OPERATORS: tuple[Operator, ...] = (
    *(RELU, RELU6, LEAKY_RELU, ELU, GELU, SILU, MISH, SIGMOID, TANH, SOFTPLUS),
    *(HARDSWISH, HARDSIGMOID, HARDTANH),
)

relu, relu_ = function_with_inplace(RELU), inplace_function(RELU)
relu6, relu6_ = function_with_inplace(RELU6), inplace_function(RELU6)
silu, silu_ = function_with_inplace(SILU), inplace_function(SILU)
mish: FunctionWithInplace = function_with_inplace(MISH)
mish_ = inplace_function(MISH)
hardswish, hardswish_ = function_with_inplace(HARDSWISH), inplace_function(HARDSWISH)
hardsigmoid, hardsigmoid_ = function_with_inplace(HARDSIGMOID), inplace_function(HARDSIGMOID)
sigmoid, sigmoid_ = function(SIGMOID), inplace_function(SIGMOID)
tanh, tanh_ = function(TANH), inplace_function(TANH)


def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """``torch.nn.functional.leaky_relu`` through oneDNN."""
    return call_activation(
        LEAKY_RELU, input, (scalar("negative_slope", negative_slope),), inplace, out
    )


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu`, written over its input."""
    return call(LEAKY_RELU, (input,), (scalar("negative_slope", negative_slope),), input, True)


def elu(
    input: Tensor, alpha: float = 1.0, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """``torch.nn.functional.elu`` through oneDNN."""
    return call_activation(ELU, input, (scalar("alpha", alpha),), inplace, out)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`elu`, written over its input."""
    return call(ELU, (input,), (scalar("alpha", alpha),), input, True)


def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """``torch.nn.functional.gelu`` through oneDNN."""
    return call(GELU, (input,), (approximate,), out)


def gelu_(input: Tensor, approximate: str = "none") -> Tensor:
    """`gelu`, written over its input."""
    return call(GELU, (input,), (approximate,), input, True)


def softplus(
    input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, out: Tensor | None = None
) -> Tensor:
    """``torch.nn.functional.softplus`` through oneDNN."""
    parameters = scalar("beta", beta), scalar("threshold", threshold)
    return call(SOFTPLUS, (input,), parameters, out)


def softplus_(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`softplus`, written over its input."""
    parameters = scalar("beta", beta), scalar("threshold", threshold)
    return call(SOFTPLUS, (input,), parameters, input, True)


def _bounds(low: float, high: float) -> tuple[float, float]:
    if type(low) is type(high) is float:
        return low, high
    return scalar("min_val", low), scalar("max_val", high)


def hardtanh(
    input: Tensor,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """``torch.nn.functional.hardtanh`` through oneDNN."""
    bounds = _bounds(min_val, max_val)
    if inplace:
        return call_activation(HARDTANH, input, bounds, inplace, out)
    return call(HARDTANH, (input,), bounds, out)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh`, written over its input."""
    return call(HARDTANH, (input,), _bounds(min_val, max_val), input, True)
