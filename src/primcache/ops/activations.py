"""The activations."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.errors import require
from primcache.core.operator import Operator
from primcache.ops.arguments import is_real, scalar
from primcache.ops.unary import (
    FunctionWithInplace,
    call_activation,
    function,
    function_with_inplace,
    inplace_function,
    unary,
)
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call

_aten = torch.ops.aten


def _clip(low: float, high: float) -> tuple[str, float, float]:
    require(is_real(low) and is_real(high) and low <= high, "bounds that float32 can't order")
    return "clip", low, high


def _gelu(approximate: str) -> tuple[str]:
    require(approximate in ("none", "tanh"), "an unknown approximation")
    return ("gelu_tanh" if approximate == "tanh" else "gelu",)


def _silu_backward(gradient: Tensor, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.silu_backward(gradient, input)
    gate = input.sigmoid()
    return gradient * gate * (1 + input * (1 - gate))


def _mish_backward(gradient: Tensor, input: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.mish_backward(gradient, input)
    gate = F.softplus(input).tanh()
    return gradient * (gate + input * input.sigmoid() * (1 - gate * gate))


RELU = unary(
    "relu",
    torch.relu,
    lambda gradient, result: _aten.threshold_backward(gradient, result, 0),
    reads="result",
)
RELU6 = unary(
    "relu6",
    F.relu6,
    lambda gradient, input: _aten.hardtanh_backward(gradient, input, 0, 6),
    function=lambda: _clip(0, 6),
)
LEAKY_RELU = unary(
    "leaky_relu",
    F.leaky_relu,
    lambda gradient, input, slope: _aten.leaky_relu_backward(gradient, input, slope, False),
    parameters={"negative_slope": "Scalar"},
)
ELU = unary(
    "elu",
    F.elu,
    lambda gradient, input, alpha: _aten.elu_backward(gradient, alpha, 1, 1, False, input),
    parameters={"alpha": "Scalar"},
)
GELU: Operator = unary(
    "gelu",
    lambda input, approximate: F.gelu(input, approximate=approximate),
    lambda gradient, input, form: _aten.gelu_backward(gradient, input, approximate=form),
    function=_gelu,
    parameters={"approximate": "str"},
    casts_result=False,
)
SILU = unary("silu", F.silu, _silu_backward)
MISH: Operator = unary("mish", F.mish, _mish_backward)
SIGMOID = unary(
    "sigmoid", torch.sigmoid, _aten.sigmoid_backward, reads="result", promotes_integers=True
)
TANH = unary("tanh", torch.tanh, _aten.tanh_backward, reads="result", promotes_integers=True)
SOFTPLUS = unary(
    "softplus",
    F.softplus,
    _aten.softplus_backward,
    parameters={"beta": "Scalar", "threshold": "Scalar"},
    casts_result=False,
)
HARDSWISH = unary("hardswish", F.hardswish, _aten.hardswish_backward)
HARDSIGMOID = unary(
    "hardsigmoid",
    F.hardsigmoid,
    # torch's own hardsigmoid_backward has no derivative.
    lambda gradient, input: _aten.hardtanh_backward(gradient / 6, input, -3, 3),
)
HARDTANH = unary(
    "hardtanh",
    F.hardtanh,
    _aten.hardtanh_backward,
    function=_clip,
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
    input: Kind, negative_slope: float = 0.01, inplace: bool = False, *, out: Array | None = None
) -> Kind:
    """``torch.nn.functional.leaky_relu``."""
    return call_activation(
        LEAKY_RELU, input, (scalar("negative_slope", negative_slope),), inplace, out
    )


def leaky_relu_(input: Kind, negative_slope: float = 0.01) -> Kind:
    """`leaky_relu`, written over its input."""
    return call(LEAKY_RELU, (input,), (scalar("negative_slope", negative_slope),), input, True)


def elu(
    input: Kind, alpha: float = 1.0, inplace: bool = False, *, out: Array | None = None
) -> Kind:
    """``torch.nn.functional.elu``."""
    return call_activation(ELU, input, (scalar("alpha", alpha),), inplace, out)


def elu_(input: Kind, alpha: float = 1.0) -> Kind:
    """`elu`, written over its input."""
    return call(ELU, (input,), (scalar("alpha", alpha),), input, True)


def gelu(input: Kind, approximate: str = "none", *, out: Array | None = None) -> Kind:
    """``torch.nn.functional.gelu``."""
    return call(GELU, (input,), (approximate,), out)


def gelu_(input: Kind, approximate: str = "none") -> Kind:
    """`gelu`, written over its input."""
    return call(GELU, (input,), (approximate,), input, True)


def softplus(
    input: Kind, beta: float = 1.0, threshold: float = 20.0, *, out: Array | None = None
) -> Kind:
    """``torch.nn.functional.softplus``."""
    parameters = scalar("beta", beta), scalar("threshold", threshold)
    return call(SOFTPLUS, (input,), parameters, out)


def softplus_(input: Kind, beta: float = 1.0, threshold: float = 20.0) -> Kind:
    """`softplus`, written over its input."""
    parameters = scalar("beta", beta), scalar("threshold", threshold)
    return call(SOFTPLUS, (input,), parameters, input, True)


def _bounds(low: float, high: float) -> tuple[float, float]:
    if type(low) is type(high) is float:
        return low, high
    return scalar("min_val", low), scalar("max_val", high)


def hardtanh(
    input: Kind,
    min_val: float = -1.0,
    max_val: float = 1.0,
    inplace: bool = False,
    *,
    out: Array | None = None,
) -> Kind:
    """``torch.nn.functional.hardtanh``."""
    bounds = _bounds(min_val, max_val)
    if inplace:
        return call_activation(HARDTANH, input, bounds, inplace, out)
    return call(HARDTANH, (input,), bounds, out)


def hardtanh_(input: Kind, min_val: float = -1.0, max_val: float = 1.0) -> Kind:
    """`hardtanh`, written over its input."""
    return call(HARDTANH, (input,), _bounds(min_val, max_val), input, True)
