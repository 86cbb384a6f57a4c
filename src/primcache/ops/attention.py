"""Scaled dot-product attention, for compiled models. It has no public function and no gradient."""

from __future__ import annotations

import math

import torch.nn.functional as F

from primcache.core.dtypes import BOOL
from primcache.core.errors import require
from primcache.core.layout import Meta, broadcast_shape
from primcache.core.operator import Operand, Operator
from primcache.kernels.attention import CANDIDATES, Attention
from primcache.ops import arguments, fusion


def _problem(
    threads: int, query: Operand, key: Operand, value: Operand, mask: Operand, scale: float | None
) -> Attention:
    dtype = fusion.require_one_dtype(query, key, value)
    query, key, value = map(arguments.tensor, (query, key, value))
    require(len(query.shape) == len(key.shape) == 4, "an operand has another rank than 4")
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    are_alike = key.shape == value.shape == (batch, heads, keys, width)
    require(are_alike and width, "the heads or the features differ")
    scale = 1 / math.sqrt(width) if scale is None else scale
    require(arguments.is_real(scale), "the scale is no finite number")
    mask = None if mask is None else arguments.tensor(mask)
    if mask:
        scores = batch, heads, queries, keys
        fits = len(mask.shape) in (2, 4) and broadcast_shape(mask.shape, scores) == scores
        require(fits, "the mask doesn't fit the scores")
        require(mask.dtype in (BOOL, dtype), "the mask has another dtype")
    # A query whose rows overlap may not have its features last in its own order.
    order = (*(dim for dim in query.order if dim != 3), 3)
    result = Meta.dense(query.shape, query.dtype, order)
    return Attention(query, key, value, mask, result, float(scale), threads)


ATTENTION = Operator(
    name="attention",
    family="dense",
    operands=("query", "key", "value", "mask?"),
    attributes={"scale": "float?"},
    reference=lambda query, key, value, mask, scale: F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale
    ),
    problem=_problem,
    candidates=CANDIDATES,
    gradient=None,
)
OPERATORS = (ATTENTION,)
