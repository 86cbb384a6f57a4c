"""Replaces each stretch of layers, and the views and glue between them, with one `Stretch`."""

from __future__ import annotations

import operator

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from primcache.core.dtypes import FLOATS
from primcache.models.graph import glue, nodes
from primcache.models.graph.nodes import SPLITS, calls, example
from primcache.models.layers import LAYERS
from primcache.models.layers.attention import attention
from primcache.models.layers.convolution import convolution
from primcache.models.layers.decoder import rms_norm
from primcache.models.layers.pooling import max_pool
from primcache.models.stretch import Stretch

_VIEWS = ("view", "reshape", "transpose", "permute", "contiguous", "flatten", "unsqueeze", "expand")


class _Members:
    """The nodes that have been gathered so far, in order."""

    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}
        self.writes = False
        self._has_images = False
        self._indices: dict[Node, None] = {}

    def take(self, node: Node) -> bool:
        reads = [source for source in node.all_input_nodes if source in self.nodes]
        is_view = reads and node.args[:1] == tuple(reads) and _is_view(node)
        if not (is_view or _is_layer(node)):
            # Among convolutions, tensors no longer lie as they did while tracing.
            call = glue.call_of(node) if reads and not self._has_images else None
            if call is None:
                return False
            node.meta["call"] = call
            self.writes |= call is glue.index_copy
        self.nodes[node] = None
        self._has_images |= node.target in (convolution, max_pool)
        self._indices |= dict.fromkeys(filter(_is_integral, node.all_input_nodes))
        return True

    def can_follow(self, node: Node) -> bool:
        """Whether a node may stay where it is, and so come to stand before them all."""
        sources = node.all_input_nodes
        if any(source in self.nodes for source in sources):
            return False
        # Dynamo's wrappers of Python's floats don't count: no run writes their dtype.
        reads_floats = any(form.dtype in FLOATS for form in filter(None, map(nodes.form, sources)))
        if calls(node, "add_") and _is_integral(node) and not reads_floats:
            # A static cache counts its positions in place, between two updates.
            return all(
                calls(index, "add", "arange") and not nodes.shares_memory(index, node)
                for index in self._indices
            )
        return nodes.is_pure(node) and not (self.writes and reads_floats)


def gather_runs(graph: Graph) -> None:
    members = _Members()
    for node in list(graph.nodes):
        if not (members.take(node) or members.can_follow(node)):
            _replace(graph, members)
            members = _Members()


def _is_integral(node: Node) -> bool:
    return nodes.is_tensor(node) and example(node).dtype == torch.int64


def _is_layer(node: Node) -> bool:
    layer = LAYERS.get(node.target)
    if layer is None or layer.call is None or example(node).requires_grad:
        return False
    if node.target is rms_norm:  # its kernel writes no other layout
        form = nodes.form(node)
        return form is not None and form.is_dense_in(range(len(form.shape)))
    if layer.source is None:
        return True
    source = layer.source(*node.args, **node.kwargs)
    return all(node.op == "placeholder" for node in filter(nodes.is_tensor, source.members))


def _is_view(node: Node) -> bool:
    if any(map(nodes.is_tensor, node.all_input_nodes[1:])):
        return False
    if calls(node, *SPLITS) or (calls(node, "getitem") and calls(node.args[0], *SPLITS)):
        return True
    if calls(node, "getitem"):
        # Most kernels would need a copy of a slice.
        if not all(user.target is attention or user.op == "output" for user in node.users):
            return False
    elif not calls(node, *_VIEWS) or node.meta.get("changes_layout"):
        return False
    base = node.args[0]
    return bool(nodes.shares_memory(node, base) and example(node).dtype == example(base).dtype)


def _replace(graph: Graph, gathered: _Members) -> None:
    members = list(gathered.nodes)
    inside: set[Node] = set()
    for node in reversed(members):
        is_needed = node.target in LAYERS or (gathered.writes and "call" in node.meta)
        if is_needed or not inside.isdisjoint(node.users):
            inside.add(node)
    run = [node for node in members if node in inside]
    outputs = [node for node in run if not inside.issuperset(node.users)]
    if sum(node.target in LAYERS for node in run) < 2 or not all(map(nodes.is_tensor, outputs)):
        return
    sources = (source for node in run for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in inside))

    with graph.inserting_before(members[-1].next):
        call = graph.call_function(Stretch(_extract(run, inputs, outputs)).call, tuple(inputs))
        last = call
        for index, node in enumerate(outputs):
            last = graph.call_function(operator.getitem, (call, index))
            node.replace_all_uses_with(last, lambda user: user not in inside, propagate_meta=True)
    for node in members:
        if node not in inside:
            last.append(node)
            last = node
    for node in reversed(run):
        graph.erase_node(node)


def _extract(run: list[Node], inputs: list[Node], outputs: list[Node]) -> GraphModule:
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["is_tensor"] = nodes.is_tensor(node)
    for node in run:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        # Dynamo's examples would outlive the compilation.
        copies[node].meta = {"call": node.meta.get("call")}
        copies[node].meta["origin"] = node.meta.get("origin")
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(nn.Module(), graph)
