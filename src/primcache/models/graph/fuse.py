"""Draws batch norm, bias, residual and activation into the product before them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.convolution import convolution
from primcache.models.layers.linear import linear
from primcache.ops import activations, fusion

Fused = dict[str, Any] | None


def fuse_epilogues(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node.target not in (linear, convolution):
            continue
        if node.target is convolution and nodes.has_uncertain_layout(node):
            continue
        matchers: tuple[Callable[[Node, Node], Fused], ...] = (_batch_norm, _residual, _activation)
        for matcher in matchers:
            user = nodes.only_user(node)
            if user is None or not nodes.looks_like(node, user):
                break
            fused = matcher(node, user)
            if fused and nodes.can_move_to(node, user):
                grown = nodes.replace(user, node.target, *node.args, **node.kwargs, **fused)
                grown.meta["origin"] = node.meta.get("origin")
                graph.erase_node(node)
                node = grown


def _batch_norm(product: Node, user: Node) -> Fused:
    bound = nodes.inference_batch_norm(user)
    if product.target is not convolution or not bound or bound["input"] is not product:
        return None
    if "precision" in product.kwargs:  # an optimised module's packed weight is to be shared
        return None
    # Without a batch dimension, batch norm would take the wrong one for the channels.
    if nodes.example(product).dim() != nodes.example(product.args[1]).dim():
        return None
    names = ("running_mean", "running_var", "weight", "bias", "eps")
    return {"norm": tuple(bound[name] for name in names)}


def _residual(product: Node, user: Node) -> Fused:
    if user.kwargs or len(user.args) != 2:
        return None
    first, second = user.args
    if not (calls(user, "add") or (calls(user, "iadd", "add_") and first is product)):
        return None
    other = second if first is product else first
    form = nodes.form(other)
    if (
        other is product
        or form is None
        or nodes.example(other).dtype != nodes.example(product).dtype
    ):
        return None
    return {"residual": other}


def _activation(product: Node, user: Node) -> Fused:
    if user.args[:1] != (product,):
        return None
    name = activation_of(user)
    return {"activation": name} if name else None


def activation_of(node: Node) -> str | None:
    """The value of ``activation=`` that does what a node does to its first argument."""
    if node.target is activations.gelu:
        return "gelu_tanh"
    if calls(node, "hardtanh") and _parameters(node, ("min_val", "max_val"), (-1, 1)) == (0, 6):
        return "relu6"
    for name, (op, wanted) in fusion.ACTIVATIONS.items():
        defaults = fusion.ACTIVATIONS[op.name][1]
        is_op = calls(node, op.name, f"{op.name}_")
        if is_op and _parameters(node, tuple(op.attributes), defaults) == wanted:
            return name
    return None


def _parameters(node: Node, names: tuple[str, ...], defaults: tuple[Any, ...]) -> object:
    bound = nodes.bind(node, "input", **dict(zip(names, defaults, strict=True)), inplace=False)
    return bound and tuple(bound[name] for name in names)
