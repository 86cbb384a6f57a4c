"""layer_norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Gradient, Operand, Operator, Saved
from primcache.kernels.normalization import CANDIDATES, LayerNorm
from primcache.kernels.widening import widened
from primcache.ops import arguments
from primcache.ops.arguments import integers
from primcache.pytorch.dispatch import call


def _problem(
    threads: int, input: Operand, weight: Operand, bias: Operand, shape: Dims, eps: Any
) -> LayerNorm:
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    require(shape and source.shape[-len(shape) :] == shape, "the input doesn't end in the shape")
    require(arguments.is_real(eps) and eps >= 0, "eps is no finite number from 0 up")
    weight, bias = (None if given is None else arguments.tensor(given) for given in (weight, bias))
    parameters = [meta for meta in (weight, bias) if meta]
    require(all(meta.shape == shape for meta in parameters), "a parameter's shape differs")
    dtypes = {meta.dtype for meta in parameters}
    if not (dtypes <= {source.dtype} or dtypes == {FLOAT32}):
        raise Unsupported("dtype", "the operands' dtypes differ")
    rows, columns = math.prod(source.shape[: -len(shape)]), math.prod(shape)
    result = Meta.dense(source.shape, source.dtype)
    return LayerNorm(source, weight, bias, rows, columns, float(eps), result, threads)


def _backward(gradient: Tensor, saved: Saved) -> Sequence[Tensor | None]:
    input, weight, bias = saved.operands
    shape, eps = saved.attributes
    # torch's second derivative accounts for the moments itself.
    with torch.no_grad():
        _, mean, inverse_deviation = torch.native_layer_norm(input, shape, weight, bias, eps)
    return torch.ops.aten.native_layer_norm_backward(  # type: ignore[no-any-return]
        gradient, input, shape, mean, inverse_deviation, weight, bias, list(saved.wanted)
    )


LAYER_NORM = Operator(
    name="layer_norm",
    family="norm",
    operands=("input", "weight?", "bias?"),
    attributes={"normalized_shape": "SymInt[]", "eps": "float"},
    reference=lambda input, weight, bias, shape, eps: F.layer_norm(input, shape, weight, bias, eps),
    problem=_problem,
    candidates=(widened(*CANDIDATES, dtype_of=lambda it, slot: it[slot].dtype), *CANDIDATES),
    gradient=Gradient(_backward, reads=((0, 1, 2),) * 3),
)
OPERATORS = (LAYER_NORM,)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """``torch.nn.functional.layer_norm``."""
    if not isinstance(normalized_shape, (tuple, list)):
        found = type(normalized_shape).__name__
        raise TypeError(f"normalized_shape must be a tuple of ints, got {found}")
    if isinstance(eps, complex):  # it would pass for an equal float in a cache key
        raise TypeError("eps must be a float, got complex")
    shape = integers("normalized_shape", normalized_shape)
    return call(LAYER_NORM, (input, weight, bias), (shape, eps))
