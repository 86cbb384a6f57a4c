"""Attention in a compiled model that needs no gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from primcache.core.dtypes import FLOAT32
from primcache.models.graph import nodes
from primcache.models.layers.layer import Call, Layer
from primcache.ops.attention import ATTENTION
from primcache.pytorch.dispatch import call


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """``scaled_dot_product_attention``."""
    return call(*_call(None, query, key, value, mask, scale))


def _call(_: None, *arguments: Any) -> Call:
    return ATTENTION, arguments[:4], arguments[4:]


def _lower(node: Node) -> None:
    if not nodes.calls(node, "scaled_dot_product_attention") or nodes.example(node).requires_grad:
        return
    plain = {"dropout_p": 0.0, "is_causal": False, "enable_gqa": False}
    bound = nodes.bind(node, "query", "key", "value", attn_mask=None, **plain, scale=None)
    if not bound or any(bound[name] != value for name, value in plain.items()):
        return
    arguments = [bound[name] for name in ("query", "key", "value", "attn_mask", "scale")]
    query, key, value, result = map(nodes.form, (*arguments[:3], node))
    if not (query and key and value and result and query.dtype == result.dtype == FLOAT32):
        return
    has_own_heads = query.shape[:2] + query.shape[3:] == key.shape[:2] + key.shape[3:]
    # Only torch's flash kernel lays out the result like the query, as primcache does.
    is_flash = len(query.shape) == 4 and result.is_dense_in(query.order)
    mask = nodes.example(bound["attn_mask"])
    # A subclass, such as a causal bias, has its own kernel.
    is_plain = mask is None or (type(mask) is type(nodes.example(node)) and mask.dim() in (2, 4))
    # Dynamo compiles a single query apart, so this graph would never see another length.
    if is_flash and has_own_heads and key.shape == value.shape and is_plain and query.shape[2] > 1:
        nodes.replace(node, attention, *arguments)


LAYERS = (Layer(attention, lower=_lower, call=_call),)
