"""Replaces one node with the operators that a function of its examples calls."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from primcache.models.graph import nodes


class _Recorder(TorchFunctionMode):
    """Adds a node for each call that gives a new tensor or symbolic size."""

    def __init__(self, place: Node) -> None:
        self._place = place
        self._known = {id(nodes.example(it)): it for it in place.all_input_nodes}

    def node_of(self, value: Any) -> Any:
        is_traced = isinstance(value, Tensor | torch.SymInt | torch.SymFloat)
        return self._known[id(value)] if is_traced else value

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        has_parts = type(result) is tuple and isinstance(result[0], Tensor)
        if has_parts or (
            isinstance(result, Tensor | torch.SymInt) and id(result) not in self._known
        ):
            is_method = getattr(Tensor, function.__name__, None) is function
            given: Any = map_aggregate((args, kwargs or {}), self.node_of)
            target = {"__getitem__": operator.getitem}.get(function.__name__, function.__name__)
            node = self._add(target if is_method else function, result, *given)
            for index, part in enumerate(result if has_parts else ()):
                self._add(operator.getitem, part, (node, index), {})
        return result

    def _add(self, target: Any, result: Any, positional: Any, named: Any) -> Node:
        kind, graph = (
            "call_method" if isinstance(target, str) else "call_function",
            self._place.graph,
        )
        with graph.inserting_before(self._place):
            node = self._known[id(result)] = graph.create_node(kind, target, positional, named)
        node.meta = {**self._place.meta, "example_value": result}
        return node


def spell_out(node: Node, function: Callable[..., Any]) -> None:
    """`function` takes the node's arguments. It gives None, before any operator, to leave the node.

    It may branch only on what Dynamo has guarded, and takes the sizes it passes on from ``size``.
    """
    is_whole = nodes.is_tensor(node)
    if not (is_whole or all(nodes.calls(user, "getitem") for user in node.users)):
        return
    examples: Any = map_arg((node.args, node.kwargs), nodes.example)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _Recorder(node) as recorder:
        result = function(*examples[0], **examples[1])
    if result is None:
        return
    replaced: Any = map_aggregate(result, recorder.node_of)
    for old in [node] if is_whole else [*node.users]:
        old.replace_all_uses_with(replaced if is_whole else replaced[old.args[1]])
        nodes.erase_unused(old, node)
