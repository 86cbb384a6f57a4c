"""Clears away what would stand between a product and the operators to fuse into it."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.activations import activation_of

_PURE_FORMS = {
    **{f"i{name}": getattr(operator, name) for name in ("add", "sub", "mul", "truediv")},
    **{f"{name}_": getattr(torch, name) for name in ("add", "sub", "mul", "div", "relu", "tanh")},
    **{f"{name}_": getattr(torch, name) for name in ("sigmoid", "clamp", "clamp_min", "clamp_max")},
    **{f"{name}_": getattr(F, name) for name in ("leaky_relu", "elu", "hardtanh")},
}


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
    for name, rank in nodes.DROPOUTS.items():
        for node in graph.find_nodes(op="call_function", target=getattr(F, name)):
            bound = nodes.bind(node, "input", p=0.5, training=True, inplace=False)
            if bound and bound["training"] is False and rank in (None, nodes.rank(node)):
                node.replace_all_uses_with(bound["input"])
                graph.erase_node(node)


def drop_idle_casts(graph: Graph) -> None:
    """A cast to the dtype that a tensor has gives that very tensor."""
    for node in list(graph.nodes):
        if nodes.is_cast(node) and nodes.example(node).dtype == nodes.example(node.args[0]).dtype:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def make_writes_pure(graph: Graph) -> None:
    """An operator that overwrites a tensor which nothing else sees may as well give a new one."""
    for node in list(graph.nodes):
        is_named = nodes.calls(node, *_PURE_FORMS)
        if not (is_named or nodes.has_inplace_flag(node)) or not node.args:
            continue
        written: Any = node.args[0]
        if not (nodes.is_inferred(node) and _is_private(written, node)):
            continue
        if not (_decides_the_result(written, node) and nodes.have_same_modes(written, node)):
            continue
        if is_named:
            function = next(it for name, it in _PURE_FORMS.items() if calls(node, name))
            node.op, node.target = "call_function", function
        node.args = node.args[: nodes.inplace_position(node)]
        node.kwargs = {name: it for name, it in node.kwargs.items() if name != "inplace"}
        written.replace_all_uses_with(node, node.__lt__)
        # Later views have the memory of the example, so it is the earlier node that gets a new one.
        old = nodes.example(written)
        written.meta["example_value"] = old.new_empty_strided(old.shape, old.stride())


def _is_private(tensor: Node, writer: Node) -> bool:
    """Whether it is new, and no view of it has been taken by the time that it is written."""
    if tensor.op in ("placeholder", "get_attr") or calls(tensor, "getitem"):
        return False
    earlier = [user for user in tensor.users if user < writer]
    if not all(nodes.is_pure(it) and not calls(it, *nodes.SPLITS) for it in (tensor, *earlier)):
        return False
    others = filter(nodes.is_tensor, (*tensor.all_input_nodes, *earlier))
    return all(nodes.form(it) and not nodes.shares_memory(it, tensor) for it in others)


def _decides_the_result(written: Node, node: Node) -> bool:
    """Whether the pure form has the dtype and the strides of the tensor that was written."""
    own = nodes.form(written)
    forms = map(nodes.form, filter(nodes.is_tensor, node.all_input_nodes))
    if not (own and own.is_dense_in(own.order)) or nodes.has_uncertain_layout(node):
        return False
    return all(form and form.dtype == own.dtype for form in forms)


def fix_slopes_and_bounds(graph: Graph) -> None:
    """Guards on the floats that activations read from attributes, even with ``dynamic=True``.

    A kernel fuses only a constant. The traced function's own arguments are left, as they may vary.
    """
    # This brings in sympy, which `optimize` has no use for.
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    def fixed(number: Any) -> Any:
        if not (calls(number, "item") and isinstance(nodes.example(number), torch.SymFloat)):
            return number
        source, hint = number.args[0], nodes.hint(nodes.example(number))
        is_attribute = source.op == "placeholder" and not source.target.endswith("_")
        is_finite = hint is not None and math.isfinite(hint)
        return guard_scalar(nodes.example(number)) if is_attribute and is_finite else number

    for node in graph.nodes:
        if activation_of(node) and nodes.is_inferred(node):
            node.args, node.kwargs = map_arg((node.args, node.kwargs), fixed)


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
