"""Replaces each stretch of layers, and the views between them, with one `Stretch`."""

from __future__ import annotations

import operator

from torch import nn
from torch.fx import Graph, GraphModule, Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers import LAYERS
from primcache.models.stretch import Stretch
from primcache.pytorch.compat import storage_id

_SPLITS = ("split", "split_with_sizes", "chunk", "unbind")
_VIEWS = ("view", "reshape", "transpose", "permute", "contiguous", "flatten", "unsqueeze", "expand")


def gather_runs(graph: Graph) -> None:
    members: dict[Node, None] = {}
    for node in list(graph.nodes):
        reads = [source for source in node.all_input_nodes if source in members]
        if _is_layer(node) or (reads and node.args[:1] == tuple(reads) and _is_view(node)):
            members[node] = None
        elif reads or not nodes.is_pure(node):
            # Any other pure node stays where it is, and so comes to stand before the run.
            _replace(graph, list(members))
            members = {}


def _is_layer(node: Node) -> bool:
    layer = LAYERS.get(node.target)
    if layer is None or layer.call is None or nodes.example(node).requires_grad:
        return False
    if layer.source is None:
        return True
    source = layer.source(*node.args, **node.kwargs)
    return all(node.op == "placeholder" for node in filter(nodes.is_tensor, source.members))


def _is_view(node: Node) -> bool:
    if calls(node, *_SPLITS) or (calls(node, "getitem") and calls(node.args[0], *_SPLITS)):
        return True
    if not calls(node, *_VIEWS) or node.meta.get("changes_layout"):
        return False
    view, base = nodes.example(node), nodes.example(node.args[0])
    shares = storage_id(view) == storage_id(base)
    return bool(shares and view.dtype == base.dtype)


def _replace(graph: Graph, members: list[Node]) -> None:
    inside: set[Node] = set()
    for node in reversed(members):
        if node.target in LAYERS or not inside.isdisjoint(node.users):
            inside.add(node)
    run = [node for node in members if node in inside]
    outputs = [node for node in run if not inside.issuperset(node.users)]
    if sum(node.target in LAYERS for node in run) < 2 or not all(map(nodes.is_tensor, outputs)):
        return
    sources = (source for node in run for source in node.all_input_nodes)
    inputs = list(dict.fromkeys(source for source in sources if source not in inside))

    with graph.inserting_before(members[-1].next):
        call = graph.call_function(Stretch(_extract(run, inputs, outputs)).call, tuple(inputs))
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
        copies[node].meta.clear()  # Dynamo's examples would outlive the compilation
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(nn.Module(), graph)
