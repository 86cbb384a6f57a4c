"""layer_norm and rms_norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32, FLOATS
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, channels_last_order, elementwise_result
from primcache.core.operator import Gradient, Operand, Operator, Saved
from primcache.kernels import rms_norm as rms_kernel
from primcache.kernels import routing
from primcache.kernels.normalization import LayerNorm
from primcache.ops import arguments
from primcache.ops.arguments import integers
from primcache.ops.recomputation import gradients_of
from primcache.pytorch import compat
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call
from primcache.pytorch.tensors import empty

_STYLES = ("torch", "llama", "gemma")
_FLOAT32_EPSILON = 2.0**-23


def require_epsilon(eps: Any) -> float:
    require(arguments.is_real(eps) and eps >= 0, "eps is no finite number from 0 up")
    return float(eps)


def suggested_order(source: Meta) -> Dims | None:
    """That of channels-last, if torch takes `source` for that."""
    rank = len(source.shape)
    may_be_last = rank in (4, 5) and source.strides[1] <= source.strides[-1]
    is_last = may_be_last and compat.looks_channels_last(empty(source))
    return channels_last_order(rank) if is_last else None


def in_suggested_format(source: Meta) -> Meta:
    return Meta.dense(source.shape, source.dtype, suggested_order(source))


def _problem(
    threads: int, input: Operand, weight: Operand, bias: Operand, shape: Dims, eps: Any
) -> LayerNorm:
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    require(shape and source.shape[-len(shape) :] == shape, "the input doesn't end in the shape")
    weight, bias = (None if given is None else arguments.tensor(given) for given in (weight, bias))
    parameters = [meta for meta in (weight, bias) if meta]
    require(all(meta.shape == shape for meta in parameters), "a parameter's shape differs")
    dtypes = {meta.dtype for meta in parameters}
    if not (dtypes <= {source.dtype} or dtypes == {FLOAT32}):
        raise Unsupported("dtype", "the operands' dtypes differ")
    result = Meta.dense(source.shape, source.dtype)
    return LayerNorm(source, weight, bias, shape, require_epsilon(eps), result, threads)


def _backward(gradient: Tensor, saved: Saved) -> Sequence[Tensor | None]:
    input, weight, bias = saved.operands
    shape, eps = saved.attributes
    # torch's second derivative accounts for the moments itself.
    with torch.no_grad():
        _, mean, inverse_deviation = torch.native_layer_norm(input, shape, weight, bias, eps)
    return torch.ops.aten.native_layer_norm_backward(
        gradient, input, shape, mean, inverse_deviation, weight, bias, list(saved.wanted)
    )


LAYER_NORM = Operator(
    name="layer_norm",
    family="norm",
    operands=("input", "weight?", "bias?"),
    attributes={"normalized_shape": "SymInt[]", "eps": "float"},
    reference=lambda input, weight, bias, shape, eps: F.layer_norm(input, shape, weight, bias, eps),
    problem=_problem,
    candidates=routing.of("layer_norm"),
    gradient=Gradient(_backward, reads=((0, 1, 2),) * 3),
)


def _rms_problem(
    threads: int, input: Operand, weight: Operand, shape: Dims, eps: Any
) -> rms_kernel.RmsNorm:
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    require(shape and source.shape[-len(shape) :] == shape, "the input doesn't end in the shape")
    weight = None if weight is None else arguments.tensor(weight)
    require(not weight or weight.shape == shape, "the weight's shape differs")
    if weight and weight.dtype not in FLOATS:
        raise Unsupported("dtype", f"no kernel takes a weight of {weight.dtype}")
    epsilon = _FLOAT32_EPSILON if eps is None else require_epsilon(eps)
    result = in_suggested_format(source)
    return rms_kernel.RmsNorm(source, weight, shape, epsilon, "torch", result, threads)


def _rms_by_torch(input: Tensor, weight: Tensor | None, shape: Dims, eps: float | None) -> Tensor:
    return F.rms_norm(input, list(shape), weight, eps)


def _rms_backward(gradient: Tensor, saved: Saved) -> Sequence[Tensor | None]:
    def normalise(input: Tensor, weight: Tensor | None) -> Tensor:
        return _rms_by_torch(input, weight, *saved.attributes)

    return gradients_of(normalise, saved.operands, saved.wanted, gradient)


RMS_NORM = Operator(
    name="rms_norm",
    family="norm",
    operands=("input", "weight?"),
    attributes={"normalized_shape": "SymInt[]", "eps": "float?"},
    reference=_rms_by_torch,
    problem=_rms_problem,
    candidates=routing.of("rms_norm"),
    gradient=Gradient(_rms_backward, reads=((0, 1),) * 2),
)


def _model_rms_problem(
    threads: int, input: Operand, weight: Operand, eps: Any, style: str
) -> rms_kernel.RmsNorm:
    require(style in _STYLES, "no such style")
    require(eps is not None or style == "torch", "this style needs an eps")
    problem = _rms_problem(threads, input, weight, arguments.tensor(input).shape[-1:], eps)
    if style == "torch":
        return problem
    source, weight, (shape, _, dtype) = problem.source, problem.weight, problem.result
    result = elementwise_result(shape, dtype, [source])
    if weight and style == "llama":
        promoted = dtype if weight.dtype == dtype else FLOAT32
        result = elementwise_result(shape, promoted, [weight, result])
    return problem._replace(style=style, result=result)


def _model_rms_by_torch(input: Tensor, weight: Tensor | None, eps: Any, style: str) -> Tensor:
    if style not in _STYLES:
        raise ValueError(f"style must be one of {', '.join(_STYLES)}, got {style!r}")
    if style == "torch":
        return _rms_by_torch(input, weight, input.shape[-1:], eps)
    wide = input.float()
    normalised = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if weight is None:
        return normalised.to(input.dtype)
    if style == "llama":
        return weight * normalised.to(input.dtype)
    return (normalised * (1.0 + weight.float())).to(input.dtype)


MODEL_RMS_NORM = Operator(
    name="model_rms_norm",
    family="norm",
    operands=("input", "weight?"),
    attributes={"eps": "float?", "style": "str"},
    reference=_model_rms_by_torch,
    problem=_model_rms_problem,
    candidates=routing.of("rms_norm"),
    gradient=None,
)
"""RMS norm over the last dimension, rounded as the models of transformers spell it out."""
OPERATORS = (LAYER_NORM, RMS_NORM, MODEL_RMS_NORM)


def _shape_of(normalized_shape: Sequence[int]) -> Dims:
    if not isinstance(normalized_shape, (tuple, list)):
        found = type(normalized_shape).__name__
        raise TypeError(f"normalized_shape must be a tuple of ints, got {found}")
    return integers("normalized_shape", normalized_shape)


def layer_norm(
    input: Kind,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Kind:
    """``torch.nn.functional.layer_norm``."""
    if isinstance(eps, complex):  # it would pass for an equal float in a cache key
        raise TypeError("eps must be a float, got complex")
    eps = arguments.scalar("eps", eps)
    return call(LAYER_NORM, (input, weight, bias), (_shape_of(normalized_shape), eps))


def rms_norm(
    input: Kind,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    eps: float | None = None,
) -> Kind:
    """``torch.nn.functional.rms_norm``."""
    eps = None if eps is None else arguments.scalar("eps", eps)
    return call(RMS_NORM, (input, weight), (_shape_of(normalized_shape), eps))
