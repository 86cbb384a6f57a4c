"""Clears away what would stand between a product and the operators to fuse into it."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.ops import activations

_X = object()
# 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), as GPT-2 and its heirs spell it.
_INNER = ("add", _X, ("mul", 0.044715, ("pow", _X, 3)))
_GELU_TANH = (
    "mul",
    ("mul", 0.5, _X),
    ("add", 1, ("tanh", ("mul", math.sqrt(2 / math.pi), _INNER))),
)


def announce_dual_levels(graph: Graph) -> None:
    """Dynamo opens a level of forward mode behind Python's back, where no layer would see it."""
    public = {
        "_enter_dual_level": forward_ad.enter_dual_level,
        "_exit_dual_level": forward_ad.exit_dual_level,
    }
    for node in graph.nodes:
        if function := public.get(getattr(node.target, "__name__", "")):
            node.target, node.args = function, ()


def drop_idle_dropout(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=F.dropout):
        bound = nodes.bind(node, "input", p=0.5, training=True, inplace=False)
        if bound and bound["training"] is False:
            node.replace_all_uses_with(bound["input"])
            graph.erase_node(node)


def drop_idle_casts(graph: Graph) -> None:
    """A cast to the dtype that a tensor has gives that very tensor."""
    for node in list(graph.nodes):
        if nodes.is_cast(node) and nodes.example(node).dtype == nodes.example(node.args[0]).dtype:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def share_sizes(graph: Graph) -> None:
    """Takes each size from the first node that has it, so that no run must end to be measured."""
    first: dict[object, Node] = {}
    for node in list(graph.nodes):
        value = nodes.example(node)
        if isinstance(value, torch.SymInt):
            size = value.node.expr
            known: Any = int(size) if size.is_number else first.setdefault(size, node)
            # FX would print a constant's method as 2.name().
            has_method = any(it.op == "call_method" and it.args[0] is node for it in node.users)
            if _measures(node) and known is not node and not has_method:
                node.replace_all_uses_with(known)
    for node in reversed(graph.nodes):
        if _measures(node):
            nodes.erase_unused(node)


def _measures(node: Node) -> bool:
    return calls(node, "size") or (calls(node, "getitem") and calls(node.args[0], "size"))


def share_unsqueezes(graph: Graph) -> None:
    """Each layer of a decoder takes the same view of cos and sin."""
    for node in list(graph.nodes):
        users = sorted(node.users)
        if all(
            calls(it, "unsqueeze") and it.args == users[0].args and not it.kwargs for it in users
        ):
            is_only_read = all(nodes.is_pure(reader) for it in users for reader in it.users)
            is_shared = users and is_only_read and nodes.have_same_modes(users[0], users[-1])
            for user in users[1:] if is_shared else ():
                user.replace_all_uses_with(users[0])
                graph.erase_node(user)


def drop_float_inputs(graph: Graph) -> None:
    """Drops the floats that nothing reads, or that Dynamo already guards to be one value.

    ``dynamic=True`` makes each float an input, which Dynamo wraps in a new tensor on every call.
    """
    for node in reversed(graph.nodes):
        if calls(node, "item") and node.args[0].op == "placeholder":
            source, value = node.args[0], nodes.example(node)
            is_fixed = isinstance(value, torch.SymFloat) and value.node.expr.is_number
            # Without a hint there is no guard. A guard takes both zeros for one, and FX would
            # print a negative base as -1.0 ** n.
            if is_fixed and (nodes.hint(value) or 0) > 0:
                node.replace_all_uses_with(nodes.hint(value))
            nodes.erase_unused(node, source)
        elif calls(node, "truediv", "_sym_sqrt") and not nodes.is_tensor(node):
            nodes.erase_unused(node)


def recognise_gelu(graph: Graph) -> None:
    for node in list(graph.nodes):
        inputs: list[Node] = []
        parts: list[Node] = []
        if not _matches(node, _GELU_TANH, inputs, parts) or len(set(inputs)) != 1:
            continue
        if any(len(part.users) != 1 for part in parts[1:]):
            continue
        if nodes.looks_like(inputs[0], node) and nodes.can_move_to(min(parts), node):
            nodes.replace(node, activations.gelu, inputs[0], "tanh")
            nodes.erase_unused(*parts[1:])


def _matches(value: Any, pattern: Any, inputs: list[Node], parts: list[Node]) -> bool:
    if pattern is _X:
        inputs.append(value)
        return isinstance(value, Node)
    if not isinstance(pattern, tuple):
        return _is_constant(value, pattern)
    name, *arguments = pattern
    if not calls(value, name) or value.kwargs or len(value.args) != len(arguments):
        return False
    parts.append(value)
    pairs = zip(value.args, arguments, strict=True)
    return all(_matches(given, wanted, inputs, parts) for given, wanted in pairs)


def _is_constant(value: Any, wanted: float) -> bool:
    if not isinstance(value, Node):
        return isinstance(value, int | float) and math.isclose(value, wanted, rel_tol=1e-9)
    # The one float input that can't change between calls is math.pi.
    if not calls(value, "_sym_sqrt") or wanted != math.sqrt(2 / math.pi):
        return False
    quotient: Any = value.args[0]
    if not calls(quotient, "truediv") or quotient.args[0] != 2:
        return False
    divisor = quotient.args[1]
    return calls(divisor, "item") and divisor.args[0].name.endswith("_math_pi")
