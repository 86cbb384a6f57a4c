"""Replaces each run of layers, with the views and glue between them, by one program."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from primcache.core.dtypes import FLOATS
from primcache.core.errors import Unsupported
from primcache.core.front import MOST_LOOPS
from primcache.models.graph import nodes, views
from primcache.models.graph.nodes import calls, example
from primcache.models.graph.sizes import Sizes, numbers_in
from primcache.models.layers import LAYERS
from primcache.models.programs import glue
from primcache.models.programs.building import build
from primcache.models.programs.runner import Runner
from primcache.models.programs.shuffling import shuffle_of

_RESHAPING_IN_PLACE = (
    *("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
    *("resize_", "resize_as_", "set_"),
)


class _Group:
    """The nodes since the last one that no program can be moved past."""

    def __init__(self, numbers: dict[Any, Node]) -> None:
        self.steps: list[Node] = []
        self.members: dict[Node, None] = {}
        """The steps, and the views and sizes of their results."""
        self.movable: set[Node] = set()
        """Views of its inputs, and arithmetic on sizes, which a program does for itself."""
        self._numbers = numbers
        self._writes = False
        self._indices: dict[Node, None] = {}

    def take(self, node: Node) -> bool:
        reads_a_member = any(source in self.members for source in node.all_input_nodes)
        if _is_layer(node) or (reads_a_member and (glue.call_of(node) or shuffle_of(node))):
            if not self._has_sizes(node):
                return False
            self.steps.append(node)
            self._writes |= glue.writes(node)
            self._indices |= dict.fromkeys(filter(_is_integral, node.all_input_nodes))
        elif not (reads_a_member and (_measures(node) or self._is_view(node))):
            return False
        self.members[node] = None
        return True

    def can_follow(self, node: Node) -> bool:
        """Whether a node may stay where it is, and so come to stand before the program."""
        sources = node.all_input_nodes
        if any(source in self.members for source in sources):
            return False
        if _measures(node) and node.op != "placeholder":
            self.movable.add(node)
            return True
        view = views.view_of(node)
        if view and view.base is node.args[0] and nodes.shares_memory(node, view.base):
            self.movable |= {node} if self._has_sizes(node) else set()
            return True
        # Dynamo's wrappers of Python's floats don't count: no program writes their dtype.
        reads_floats = any(form.dtype in FLOATS for form in filter(None, map(nodes.form, sources)))
        if calls(node, "add_") and _is_integral(node) and not reads_floats:
            # A static cache counts its positions in place, between two updates.
            return all(
                calls(index, "add", "arange") and not nodes.shares_memory(index, node)
                for index in self._indices
            )
        return nodes.is_pure(node) and not (self._writes and reads_floats)

    def known_numbers(self) -> dict[Any, Node]:
        """Those that are computed before the program, if it comes after the members so far."""
        last = next(reversed(self.members), None)
        return {
            term: node
            for term, node in self._numbers.items()
            if node.op == "placeholder"
            or (last and node < last and node not in self.members and node not in self.movable)
        }

    def _is_view(self, node: Node) -> bool:
        return views.is_split(node) or (views.view_of(node) is not None and self._has_sizes(node))

    def _has_sizes(self, node: Node) -> bool:
        sizes = Sizes(lambda term: 0 if term in self.known_numbers() else None)
        try:
            return len([*map(sizes.of, example(node).shape)]) <= MOST_LOOPS
        except Unsupported:
            return False


def gather_programs(graph: Graph) -> None:
    numbers = numbers_in(graph)
    group = _Group(numbers)
    # A tensor has one example, which shows only the last of its shapes.
    reshaped = {id(example(node)) for node in graph.nodes if calls(node, *_RESHAPING_IN_PLACE)}
    for node in list(graph.nodes):
        is_sure = reshaped.isdisjoint(id(example(it)) for it in (node, *node.all_input_nodes))
        if not (is_sure and (group.take(node) or group.can_follow(node))):
            _replace(graph, group)
            group = _Group(numbers)


def _is_integral(node: Node) -> bool:
    return nodes.is_tensor(node) and example(node).dtype == torch.int64


def _measures(node: Node) -> bool:
    is_size = isinstance(example(node), torch.SymInt | torch.Size)
    return is_size and nodes.is_pure(node) and not calls(node, "item")


def _is_layer(node: Node) -> bool:
    layer = LAYERS.get(node.target)
    if layer is None or layer.call is None or not nodes.form(node) or example(node).requires_grad:
        return False
    if layer.source is None:
        return True
    source = layer.source(*node.args, **node.kwargs)
    return all(node.op == "placeholder" for node in filter(nodes.is_tensor, source.members))


def _with_sources(wanted: Iterable[Node], among: set[Node]) -> set[Node]:
    """These nodes, and all that they need of the others."""
    found = set(wanted)
    pending = list(found)
    while pending:
        pending += (new := among.intersection(pending.pop().all_input_nodes) - found)
        found |= new
    return found


def _replace(graph: Graph, group: _Group) -> None:
    """A view that is needed afterwards is taken by torch, of an output."""
    steps, members = set(group.steps), set(group.members)
    if not any(node.target in LAYERS for node in steps):
        return
    inside = _with_sources(steps, members | group.movable)
    wanted = (node for node in members - steps if not members.issuperset(node.users))
    later = _with_sources(wanted, members - steps)
    in_later, earlier = sorted(later), sorted(members - later, reverse=True)
    outputs = [node for node in group.steps if not (members - later).issuperset(node.users)]
    try:
        program, inputs = build(group.steps, inside, outputs, group.known_numbers())
    except Unsupported:
        return
    # Node by node, it also needs the numbers that the program works out for itself.
    ordered = sorted(inside)
    sources = (source for node in ordered for source in node.all_input_nodes)
    others = dict.fromkeys(it for it in sources if it not in inside and it not in inputs.nodes)
    arguments = [*inputs.nodes, *others]
    runner = Runner(program, inputs, _extract(ordered, arguments, outputs))

    with graph.inserting_before(next(reversed(group.members)).next):
        last = call = graph.call_function(runner.program, tuple(arguments))
        for index, node in enumerate(outputs):
            last = graph.call_function(operator.getitem, (call, index))
            node.replace_all_uses_with(last, lambda user: user not in earlier, propagate_meta=True)
    for node in in_later:
        last.append(node)
        last = node
    for node in earlier:
        node.args, node.kwargs = (), {}  # a step may read a view that now comes after it
    for node in earlier:
        graph.erase_node(node)
    nodes.erase_unused(*sorted(group.movable & inside, reverse=True))


def _extract(
    inside: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
) -> GraphModule:
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
    for node in inside:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # Dynamo's examples would outlive the compilation.
        copies[node].meta = {"origin": node.meta.get("origin")}
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(nn.Module(), graph)
