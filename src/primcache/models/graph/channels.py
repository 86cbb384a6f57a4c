"""Keeps chains of convolutions in channels-last, and gives all other nodes eager's layout."""

from __future__ import annotations

from torch.fx import Graph, Node

from primcache.models import layers
from primcache.models.graph import nodes

# These take any layout, keep it, and return a new tensor.
_KEEP_LAYOUT = (
    *("add", "mul", "cat", "relu", "relu6", "gelu", "silu", "hardswish", "sigmoid", "batch_norm"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate"),
)


def keep_channels_last(graph: Graph) -> None:
    free: set[Node] = set()
    for node in list(graph.nodes):
        if not _is_link(node):
            continue
        is_fed = any(source in free for source in node.all_input_nodes)
        goes_on = bool(node.users) and all(map(_is_link, node.users))
        is_convolution = node.target is layers.convolution
        if not (is_fed or (is_convolution and goes_on)):
            continue
        if is_convolution:
            node.update_kwarg("channels_last", True)
        if goes_on:
            free.add(node)
            continue
        # Every user gets the one copy, so that a write through it is seen by them all.
        users = list(node.users)
        with graph.inserting_after(node):
            restored = graph.call_method("contiguous", (node,))
        restored.meta = dict(node.meta)
        for user in users:
            user.replace_input_with(node, restored)


def _is_link(node: Node) -> bool:
    form = nodes.form(node)
    if form is None or len(form.shape) != 4 or not form.is_dense_in(range(4)):
        return False
    if node.target is layers.convolution:
        return bool(nodes.example(node.args[1]).dim() == 4)
    return nodes.calls(node, *_KEEP_LAYOUT) and not nodes.writes(node)
