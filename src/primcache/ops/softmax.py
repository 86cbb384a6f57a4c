"""softmax and log_softmax."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from primcache.core.dtypes import BOOL, DType
from primcache.core.errors import require
from primcache.core.layout import Meta, broadcast_shape
from primcache.core.operator import Gradient, Number, Operand, Operator, Saved
from primcache.kernels import routing
from primcache.kernels.softmax import Softmax
from primcache.ops import arguments
from primcache.ops.arguments import integer
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call, route
from primcache.pytorch.tensors import dtype_of
from primcache.pytorch.tracing import trace


def _problem(
    is_log: bool, threads: int, input: Operand, scale: Operand, mask: Operand, dim: int, dtype: Any
) -> Softmax:
    source, mask = arguments.tensor(input), None if mask is None else arguments.tensor(mask)
    require(dtype is None or isinstance(dtype, torch.dtype), "dtype is no torch.dtype")
    require(scale is None or isinstance(scale, Number), "the scale is no number")
    rank = len(source.shape) or 1
    require(-rank <= dim < rank, "dim is out of range")
    scores = source.dtype if dtype is None else dtype_of(dtype)
    if scale is not None or mask is not None:
        scores = _dtype_of_scores(source, mask)
    result = Meta.dense(source.shape, scores if dtype is None else dtype_of(dtype))
    arguments.require_floating(result.dtype)
    require(result.dtype == scores or result.dtype.holds(scores), "dtype rounds the scores")
    return Softmax(is_log, source, scale is not None, mask, scores, dim % rank, result, threads)


def _dtype_of_scores(source: Meta, mask: Meta | None) -> DType:
    arguments.require_floating(source.dtype)
    if mask is None:
        return source.dtype
    fits = broadcast_shape(mask.shape, source.shape) == source.shape
    require(fits, "the mask doesn't broadcast to the input")
    return source.dtype if mask.dtype == BOOL else arguments.promoted(source, mask)


def _scores(name: str, input: Tensor, scale: Any, mask: Any) -> Tensor:
    scores: Tensor = input if scale is None else input * scale
    if mask is None:
        return scores
    if not isinstance(mask, Tensor):
        raise TypeError(f"{name}: expected a tensor as mask, got {type(mask).__name__}")
    pairs = zip(reversed(mask.shape), reversed(input.shape), strict=False)
    if mask.dim() > input.dim() or any(size != full and size != 1 for size, full in pairs):
        raise RuntimeError(
            f"{name}: expected a mask that broadcasts to the input's shape {tuple(input.shape)}, "
            f"got {tuple(mask.shape)}"
        )
    return scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask


def _operator(name: str) -> Operator:
    backward = getattr(torch.ops.aten, f"_{name}_backward_data")
    function = getattr(torch, name)

    def formula(gradient: Tensor, saved: Saved) -> tuple[Tensor | None, ...]:
        input, scale, mask = saved.operands
        for_scores = backward(gradient, saved.result, saved.attributes[0], saved.result.dtype)
        if mask is not None and mask.dtype == torch.bool:
            for_scores = for_scores.masked_fill(~mask, 0)
        for_scale = for_scores * input if saved.wanted[1] else None
        return for_scores if scale is None else for_scores * scale, for_scale, for_scores

    def reference(input: Tensor, scale: Any, mask: Any, dim: int, dtype: Any) -> Any:
        return function(_scores(name, input, scale, mask), dim, dtype=dtype)

    return Operator(
        name=name,
        family="softmax",
        operands=("input", "scale?", "mask?"),
        attributes={"dim": "int", "dtype": "ScalarType?"},
        reference=reference,
        problem=partial(_problem, name == "log_softmax"),
        candidates=routing.of("softmax"),
        gradient=Gradient(formula, reads=((1, 2), (0, 2)), reads_result=True),
        casts_result=False,
        overloads={"default": ("Tensor", "", ""), "masked": ("Tensor", "Scalar?", "Tensor?")},
    )


OPERATORS = SOFTMAX, LOG_SOFTMAX = _operator("softmax"), _operator("log_softmax")


def softmax(
    input: Kind,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    out: Array | None = None,
    scale: float | None = None,
    mask: Array | None = None,
) -> Kind:
    """``torch.softmax(input * scale + mask, dim, dtype)``, over the last dimension by default.

    `mask` broadcasts to `input`. A boolean one keeps where it is true, as
    ``masked_fill(~mask, -inf)`` does, so a row with nothing kept is NaN.
    """
    dim = dim if type(dim) is int else integer("dim", dim)
    # This is `call`, whose frame would be a tenth of a small softmax's time.
    run: Any = trace if is_dynamo_compiling() else route
    return run(SOFTMAX, (input, scale, mask), (dim, dtype), out, False)


def softmax_(
    input: Kind,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | None = None,
    mask: Array | None = None,
) -> Kind:
    """`softmax`, written over its input."""
    return call(SOFTMAX, (input, scale, mask), (integer("dim", dim), dtype), input, True)


def log_softmax(
    input: Kind,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    out: Array | None = None,
    scale: float | None = None,
    mask: Array | None = None,
) -> Kind:
    """The logarithm of `softmax`, computed as ``torch.log_softmax`` does."""
    return call(LOG_SOFTMAX, (input, scale, mask), (integer("dim", dim), dtype), out)


def log_softmax_(
    input: Kind,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | None = None,
    mask: Array | None = None,
) -> Kind:
    """`log_softmax`, written over its input."""
    return call(LOG_SOFTMAX, (input, scale, mask), (integer("dim", dim), dtype), input, True)
