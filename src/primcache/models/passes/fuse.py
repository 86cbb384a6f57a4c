"""Draws batch norm, scales, residual and activation into the product before them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls, example
from primcache.models.layers.activations import epilogue_of
from primcache.models.layers.arithmetic import scaling_of
from primcache.models.layers.convolution import convolution
from primcache.models.layers.folding import are_foldable
from primcache.models.layers.linear import linear

Fused = dict[str, Any] | None


def fuse_epilogues(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target not in (linear, convolution):
            continue
        if node.target is convolution and nodes.has_uncertain_layout(node):
            continue
        for matcher in (_batch_norm, _scale, _residual, _activation):
            user = nodes.only_user(node)
            if user is None or nodes.is_excluded(user) or not nodes.looks_like(node, user):
                break
            fused = matcher(node, user)
            if fused and nodes.can_move_to(node, user):
                sources = user.all_input_nodes
                grown = nodes.replace(user, node.target, *node.args, **node.kwargs, **fused)
                grown.meta["origin"] = node.meta.get("origin")
                nodes.erase_unused(*(it for it in sources if it.op != "placeholder"))
                node = grown


def _batch_norm(product: Node, user: Node) -> Fused:
    bound = nodes.inference_batch_norm(user)
    if product.target is not convolution or not bound or bound["input"] is not product:
        return None
    # Without a batch dimension, batch norm would take the wrong one for the channels.
    if example(product).dim() != example(product.args[1]).dim():
        return None
    names = ("running_mean", "running_var", "weight", "bias", "eps")
    return {"norm": tuple(bound[name] for name in names)}


def _scale(product: Node, user: Node) -> Fused:
    weight, bias = product.args[1:3]
    if not are_foldable(weight, bias) or example(user).requires_grad:
        return None
    # In float16, a small scale would leave nothing of the weights.
    if example(product).dtype != example(weight).dtype or example(weight).dtype == torch.float16:
        return None
    if product.target is linear and nodes.is_frozen(weight):
        return None
    channels = -1 if product.target is linear else 1 - example(weight).dim()
    outputs = example(product).shape[channels]
    if bias is not None and not nodes.are_equal(example(bias).shape, (_outputs(product),)):
        return None
    if scaled := scaling_of(user):
        return {"scale": scaled[1]}
    other = _other_operand(product, user, "mul")
    if other is None or not _is_by_output(other, channels, outputs):
        return None
    while _keeps_elements(other) and nodes.can_move_to(other, user):
        other = other.args[0]
    return {"scale": other} if are_foldable(other) and not nodes.is_frozen(other) else None


def _outputs(product: Node) -> Any:
    """Those of its whole weight, which may be stored inputs by outputs."""
    return example(product.args[1]).shape[product.args[3:] == (True,)]


def _is_by_output(scale: Node, channels: int, outputs: Any) -> bool:
    shape, count = example(scale).shape, example(scale).numel()
    if nodes.are_equal(count, 1):
        return True
    is_along = len(shape) >= -channels and nodes.are_equal(shape[channels], outputs)
    return is_along and nodes.are_equal(count, outputs)


def _keeps_elements(node: Node) -> bool:
    """Whether it is a view that has all of a tensor's elements, in their order."""
    if calls(node, "getitem"):
        index = node.args[1] if type(node.args[1]) is tuple else node.args[1:]
        return all(each in (None, ..., slice(None)) for each in index)
    is_view = calls(node, "view", "reshape", "unsqueeze") and bool(node.args)
    return is_view and example(node).dtype == example(node.args[0]).dtype


def _other_operand(product: Node, user: Node, name: str) -> Any:
    """That of a plain sum or product, if it is another tensor of the product's dtype."""
    if not calls(user, name) or user.kwargs or len(user.args) != 2:
        return None
    other = user.args[user.args[0] is product]
    is_alike = nodes.form(other) is not None and example(other).dtype == example(product).dtype
    return other if is_alike and other is not product else None


def _residual(product: Node, user: Node) -> Fused:
    other = _other_operand(product, user, "add")
    return other and {"residual": other}


def _activation(product: Node, user: Node) -> Fused:
    name = epilogue_of(user) if user.args[:1] == (product,) else None
    return {"activation": name} if name else None
