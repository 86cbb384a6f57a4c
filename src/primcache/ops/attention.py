"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import BOOL, FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, broadcast_shape
from primcache.core.operator import Gradient, Operand, Operator, Saved
from primcache.kernels import routing
from primcache.kernels.attention import Attention
from primcache.ops import arguments, fusion
from primcache.ops.recomputation import gradients_of
from primcache.pytorch import compat
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call


def _problem(
    threads: int,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand,
    scale: float | None,
    is_causal: bool,
    enable_gqa: bool,
) -> Attention:
    dtype = fusion.require_one_dtype(query, key, value)
    query, key, value = map(arguments.tensor, (query, key, value))
    mask = None if mask is None else arguments.tensor(mask)
    shapes = query.shape, key.shape, value.shape
    require(min(map(len, shapes)) >= 2 + enable_gqa, "an operand has too few dimensions")
    if not all(map(all, shapes)):
        raise Unsupported("empty")
    (queries, width), (keys, key_width), (values, value_width) = (each[-2:] for each in shapes)
    require(width == key_width, "the query's and the key's features differ")
    require(keys == values, "the key's and the value's positions differ")
    scale = 1 / math.sqrt(width) if scale is None else scale
    require(arguments.is_real(scale), "the scale is no finite number")
    # torch's flash kernel scales the minus infinities that hide the later keys, and so gives NaN.
    require(not is_causal or scale > 1e-37, "the scale of causal attention is not positive")

    group, key_outer, value_outer = 1, key.shape[:-2], value.shape[:-2]
    if enable_gqa:
        heads = query.shape[-3]
        group = _group(heads, key_outer[-1], value_outer[-1])
        key_outer, value_outer = (*key_outer[:-1], heads), (*value_outer[:-1], heads)
    of_scores = _broadcast(query.shape[:-2], key_outer)
    outer = _broadcast(of_scores, value_outer)
    is_flash = (
        all(len(shape) == 4 and shape[0] == outer[0] for shape in shapes)
        and key.shape == value.shape
        and query.shape[:2] == key_outer
        and query.strides[3] == key.strides[3] == value.strides[3] == 1
        and (mask is None or len(mask.shape) in (2, 4))
    )
    if mask:
        scores = *of_scores, queries, keys
        fits = broadcast_shape(mask.shape, scores) == scores
        require(fits and (len(mask.shape) > 1 or len(scores) != 4), "the mask doesn't fit")
        require(mask.dtype in (BOOL, FLOAT32, dtype), "the mask has another dtype")
        require(is_flash or not is_causal, "only torch's flash kernel takes two masks")
    # That kernel lays out the result like the query, which may not have its features last in its
    # own order if its rows overlap.
    order = (*(dim for dim in query.order if dim != 3), 3) if is_flash else None
    result = Meta.dense((*outer, queries, value_width), dtype, order)
    return Attention(query, key, value, mask, result, group, float(scale), is_causal, threads)


def _group(heads: int, *others: int) -> int:
    require(not any(heads % count for count in others), "the heads don't fall into groups")
    shared = set(others) - {1, heads}
    require(len(shared) <= 1, "the keys and the values are grouped differently")
    return heads // shared.pop() if shared else 1


def _broadcast(first: Dims, second: Dims) -> Dims:
    shape = broadcast_shape(first, second)
    if shape is None:
        raise Unsupported("unimplemented", "the outer dimensions don't broadcast")
    return shape


def _by_torch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool,
    enable_gqa: bool,
    dropout_p: float = 0.0,
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _backward(gradient: Tensor, saved: Saved) -> Sequence[Tensor | None]:
    scale, is_causal, enable_gqa = saved.attributes
    builds_graph = torch.is_grad_enabled()

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if not builds_graph:
            return _by_torch(query, key, value, mask, scale, is_causal, enable_gqa)
        # torch's flash kernel has no second derivative. It takes no operands of five dimensions.
        if mask is not None and is_causal:
            earlier = mask.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
            mask = mask & earlier if mask.dtype == torch.bool else mask.where(earlier, -math.inf)
        is_deepened = query.dim() == key.dim() == value.dim() == 4
        query = query[None] if is_deepened else query
        result = _by_torch(query, key, value, mask, scale, is_causal and mask is None, enable_gqa)
        return result[0] if is_deepened else result

    return gradients_of(attend, saved.operands, saved.wanted, gradient)


SCALED_DOT_PRODUCT_ATTENTION = Operator(
    name="scaled_dot_product_attention",
    family="dense",
    operands=("query", "key", "value", "attn_mask?"),
    attributes={"scale": "float?", "is_causal": "bool", "enable_gqa": "bool"},
    reference=_by_torch,
    problem=_problem,
    candidates=routing.of("attention"),
    gradient=Gradient(_backward, reads=((0, 1, 2, 3),) * 4),
    reads_width=True,  # for its default scale
)
ATTENTION = replace(
    SCALED_DOT_PRODUCT_ATTENTION,
    name="attention",
    operands=("query", "key", "value", "mask?"),
    gradient=None,
)
"""The same for compiled models, under the name that their events have."""
OPERATORS = (SCALED_DOT_PRODUCT_ATTENTION, ATTENTION)


def _refuse(*given: Any) -> Attention:
    require(not given[-1], "dropout_p is not 0")
    raise Unsupported("unimplemented", "torch has no flash kernel for this mask beside is_causal")


_LEFT_TO_TORCH = replace(
    SCALED_DOT_PRODUCT_ATTENTION,
    attributes={**SCALED_DOT_PRODUCT_ATTENTION.attributes, "dropout_p": "float"},
    problem=_refuse,
    gradient=None,
)
"""Having no gradient, it is torch's own operator to tracers too, which so see the random draws."""


def scaled_dot_product_attention(
    query: Kind,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Kind:
    """``torch.nn.functional.scaled_dot_product_attention``."""
    if type(is_causal) is not bool or type(enable_gqa) is not bool:
        is_causal, enable_gqa = (
            arguments.flag("is_causal", is_causal),
            arguments.flag("enable_gqa", enable_gqa),
        )
    attributes: tuple[Any, ...]
    attributes = None if scale is None else arguments.scalar("scale", scale), is_causal, enable_gqa
    if compat.is_any_autocast_enabled():
        query, key, value, attn_mask = fusion.autocast((query, key, value, attn_mask))
    # Then eager has no use for its flash kernel, and gives a contiguous result.
    is_spelled_out = getattr(attn_mask, "requires_grad", False) or not compat.has_flash_attention()
    if dropout_p != 0 or (is_spelled_out and is_causal and attn_mask is not None):
        return call(_LEFT_TO_TORCH, (query, key, value, attn_mask), (*attributes, dropout_p))
    if is_spelled_out and isinstance(query, Tensor):
        query = query.contiguous()
    return call(SCALED_DOT_PRODUCT_ATTENTION, (query, key, value, attn_mask), attributes)
