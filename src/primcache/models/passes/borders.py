"""Folds explicit padding with zeros into the convolution after it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls, example
from primcache.models.layers.convolution import convolution
from primcache.ops.convolution import Sides


def fold_padding(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=convolution):
        padded: Any = node.args[0]
        bound = calls(padded, "pad") and nodes.bind(
            padded, "input", "pad", mode="constant", value=0
        )
        if not (bound and bound["mode"] == "constant" and _is_zero(bound["value"])):
            continue
        if not (nodes.is_inferred(padded) and nodes.is_inferred(node)):
            continue
        if not (_keeps_layout(bound["input"], padded) and nodes.can_move_to(padded, node)):
            continue
        geometry: Any = node.args[3]
        stride, own, *rest = geometry
        if (padding := _total(own, bound["pad"], example(node.args[1]).dim() - 2)) is not None:
            node.args = bound["input"], *node.args[1:3], (stride, padding, *rest)
            nodes.erase_unused(padded)


def _is_zero(value: Any) -> bool:
    """A module's value is an input with ``dynamic=True``, on which torch's ``pad`` has guarded."""
    number = example(value)
    if isinstance(number, torch.SymFloat):
        return bool(number.node.expr.is_number and nodes.hint(number) == 0)
    return number is None or (type(number) in (int, float) and number == 0)


def _keeps_layout(input: Node, padded: Node) -> bool:
    """A convolution lays out its result by its input."""
    before, after = nodes.form(input), nodes.form(padded)
    if not (before and after and before.numel) or nodes.has_uncertain_layout(padded):
        return False
    return len(before.shape) == 3 or before.is_dense_in(after.order)


def _total(own: Any, amounts: Any, rank: int) -> Any:
    """A convolution's padding with `amounts` added, which go from the last dimension back."""
    # This brings in sympy, which `optimize` has no use for.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    own = [0] if own == "valid" else [*own] if isinstance(own, list | tuple) else [own]
    if not isinstance(amounts, list | tuple) or len(amounts) > 2 * rank:
        return None
    if not all(type(it) is int for it in own) or any(map(nodes.is_tensor, amounts)):
        return None
    # A negative amount crops.
    if not all(statically_known_true(example(it) >= 0) for it in amounts):
        return None
    if any(own) and not all(type(it) is int for it in amounts):
        return None
    amounts = [*amounts, *[0] * (2 * rank - len(amounts))]
    before, after = (
        tuple(it + more if more else it for it, more in zip(side, own * rank, strict=False))
        for side in (amounts[-2::-2], amounts[::-2])
    )
    return before if before == after else Sides(before, after)
