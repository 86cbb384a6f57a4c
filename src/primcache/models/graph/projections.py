"""Makes one product of the projections that feed attention."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.attention import attention
from primcache.models.layers.linear import joined_linear, linear


def join_projections(graph: Graph) -> None:
    for node in list(graph.nodes):
        if not (calls(node, "scaled_dot_product_attention") or node.target is attention):
            continue
        by_input: dict[Any, set[Node]] = {}
        for projection in filter(None, map(_projection, node.args[:3])):
            by_input.setdefault(projection.args[0], set()).add(projection)
        for group in by_input.values():
            if len(group) > 1:
                _join(sorted(group))


def _projection(heads: Any) -> Node | None:
    """The linear layer behind ``linear(x).view(..., heads, size).transpose(...)``.

    Such a view works on a slice of a wider product, and nothing but the attention sees its gaps.
    """
    if not calls(heads, "transpose", "permute") or len(heads.users) != 1:
        return None
    split = heads.args[0]
    if not calls(split, "view", "reshape") or len(split.users) != 1:
        return None
    product: Node = split.args[0]
    if product.target is not linear or len(product.users) != 1:
        return None
    before, after = nodes.form(product), nodes.form(split)
    if before is None or after is None or after.shape[:-2] != before.shape[:-1]:
        return None
    return product if len(product.args) == 3 and not product.kwargs else None


def _join(group: list[Node]) -> None:
    first, last = group[0], group[-1]
    weights, biases = ([node.args[index] for node in group] for index in (1, 2))
    parameters = [value for value in (*weights, *biases) if value is not None]
    if len({bias is None for bias in biases}) > 1 or not nodes.can_move_to(first, last):
        return
    if not all(isinstance(value, Node) and value.op == "placeholder" for value in parameters):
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
