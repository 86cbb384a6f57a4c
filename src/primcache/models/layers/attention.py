"""Attention in a compiled model that needs no gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from primcache.core.dtypes import FLOATS
from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.layers.layer import Layer
from primcache.ops import fusion
from primcache.ops.attention import ATTENTION
from primcache.pytorch import compat
from primcache.pytorch.dispatch import call


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    is_causal: bool = False,
    enable_gqa: bool = False,
) -> Tensor:
    """``scaled_dot_product_attention``."""
    operands = fusion.autocast((query, key, value, mask))
    return call(ATTENTION, tuple(operands), (scale, is_causal, enable_gqa))


def _call(_: None, *arguments: Any) -> Call:
    return ATTENTION, arguments[:4], arguments[4:]


def _lower(node: Node) -> None:
    if not nodes.calls(node, "scaled_dot_product_attention") or nodes.example(node).requires_grad:
        return
    options = {"is_causal": False, "scale": None, "enable_gqa": False}
    bound = nodes.bind(node, "query", "key", "value", attn_mask=None, dropout_p=0.0, **options)
    if not bound or bound["dropout_p"] != 0:
        return
    names = "query", "key", "value", "attn_mask", "scale", "is_causal", "enable_gqa"
    arguments = [bound[name] for name in names]
    query, key, value, result = map(nodes.form, (*arguments[:3], node))
    if not (query and key and value and result and result.dtype in FLOATS):
        return
    mask = nodes.example(bound["attn_mask"])
    # A subclass, such as a causal bias, has its own kernel.
    is_plain = mask is None or (compat.is_fake(mask) and mask.dim() > 1 and not mask.requires_grad)
    # Where torch's flash kernel could run, primcache lays out the result as that does: like the
    # query. A graph that has turned the kernel off may count on another layout.
    suits_flash = len(query.shape) == len(result.shape) == 4 and key.shape == value.shape
    if is_plain and (not suits_flash or result.is_dense_in(query.order)):
        nodes.replace(node, attention, *arguments)


LAYERS = (Layer(attention, lower=_lower, call=_call),)
