"""Makes one product of the projections that feed attention, or a gate."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.attention import attention
from primcache.models.layers.decoder import gate, rms_norm, rotary
from primcache.models.layers.linear import joined_linear, linear


def join_projections(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not _is_attention(node) and node.target is not gate:
            continue
        by_input: dict[Any, set[Node]] = {}
        for projection in filter(None, map(_projection, node.args[:3])):
            by_input.setdefault(projection.args[0], set()).add(projection)
        for group in by_input.values():
            if len(group) > 1:
                _join(sorted(group))


def _is_attention(node: Node) -> bool:
    return calls(node, "scaled_dot_product_attention") or node.target is attention


def _projection(node: Any) -> Node | None:
    """The linear layer behind an operand, if it could as well be a slice of a wider one."""
    while isinstance(node, Node) and node.target is not linear:
        node = _earlier(node)
    if not isinstance(node, Node) or len(node.args) != 3 or node.kwargs:
        return None
    weight, bias = map(nodes.example, node.args[1:])
    # A bias that is broadcast has no place of its own among the others.
    if bias is not None and not nodes.are_equal(tuple(bias.shape), tuple(weight.shape[:1])):
        return None
    return node if all(_hides_gaps(user, node) for user in node.users) else None


def _earlier(node: Node) -> Any:
    """One step back on the way from a projection to attention, which may lead through a cache."""
    if node.op == "placeholder" or calls(node, "zeros"):
        return next((it.args[-1] for it in node.users if _is_update(it, node)), None)
    if calls(node, "cat") and node.args and isinstance(node.args[0], list | tuple):
        return node.args[0][-1]
    is_view = calls(node, "view", "reshape", "transpose", "permute", "getitem")
    return node.args[0] if node.args and (is_view or node.target in (rotary, rms_norm)) else None


def _is_update(node: Node, cache: Node) -> bool:
    # The search must end, so it follows no update with what was read from the cache.
    is_copy = calls(node, "index_copy_") and len(node.args) == 4 and node.args[0] is cache
    return is_copy and node is min(cache.users)


def _hides_gaps(user: Node, source: Node) -> bool:
    """Whether a user works on rows that have gaps between them, and lets nothing else see those."""
    if calls(user, "view", "reshape"):
        before, after = nodes.form(source), nodes.form(user)
        if source.target is not linear or not (before and after):
            return False
        if after.shape[:-2] != before.shape[:-1]:
            return False
    elif not calls(user, "transpose", "permute"):
        is_copied = calls(user, "cat") or (
            calls(user, "index_copy_") and user.args[0] is not source
        )
        return is_copied or _is_attention(user) or user.target in (rotary, rms_norm, gate)
    return all(_hides_gaps(each, user) for each in user.users)


def _join(group: list[Node]) -> None:
    first, last = group[0], group[-1]
    weights, biases = ([node.args[index] for node in group] for index in (1, 2))
    parameters = [value for value in (*weights, *biases) if value is not None]
    if len({bias is None for bias in biases}) > 1 or not nodes.can_move_to(first, last):
        return
    if not all(isinstance(value, Node) and value.op == "placeholder" for value in parameters):
        return
    if len({nodes.example(node).requires_grad for node in group}) > 1:
        return
    widths = [nodes.example(weight).shape[0] for weight in weights]
    if not all(type(width) is int for width in widths):
        return
    graph = first.graph
    with graph.inserting_before(first):
        joined = graph.call_function(joined_linear, (first.args[0], weights, biases))
        parts = graph.call_method("split_with_sizes", (joined, widths, -1))
    joined.meta = {**first.meta}
    for index, node in enumerate(group):
        nodes.replace(node, operator.getitem, parts, index)
