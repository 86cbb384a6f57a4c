"""Keeps chains of convolutions in channels-last, and gives all other nodes eager's layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from primcache.models.graph import nodes
from primcache.models.layers.convolution import convolution
from primcache.models.layers.pooling import max_pool

# These take any layout, keep it, and return a new tensor.
_KEEP_LAYOUT = (
    *("add", "mul", "cat", "relu", "relu6", "gelu", "silu", "hardswish", "sigmoid", "batch_norm"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate"),
)


def keep_channels_last(graph: Graph) -> None:
    free: set[Node] = set()
    surely_last: set[object] = set()
    for node in list(graph.nodes):
        if not _is_link(node):
            continue
        is_fed = any(source in free for source in node.all_input_nodes)
        goes_on = bool(node.users) and all(map(_is_link, node.users))
        is_convolution = node.target is convolution
        if not (is_fed or (is_convolution and goes_on)):
            continue
        if is_convolution and node.args[0] not in surely_last:
            with graph.inserting_before(node):
                node.update_arg(0, _channels_last(node.args[0]))
        if is_convolution or (node.target is max_pool and node.args[0] in surely_last):
            surely_last.add(node)
        if goes_on:
            free.add(node)
            continue
        # Every user gets the one copy, so that a write through it is seen by them all.
        users = list(node.users)
        with graph.inserting_after(node):
            restored = graph.call_function(contiguous, (node,))
        restored.meta = {**node.meta, "is_primcache": True}
        for user in users:
            user.replace_input_with(node, restored)


def contiguous(images: Tensor) -> Tensor:
    """Unlike the method, this also resets the strides of one channel, or of one position."""
    _, channels, height, width = images.shape
    if images.stride() == (channels * height * width, height * width, width, 1):
        return images
    return images.clone(memory_format=torch.contiguous_format)


def _channels_last(node: Any) -> Node:
    options = {"memory_format": torch.channels_last}
    copy: Node = node.graph.call_method("contiguous", (node,), options)
    copy.meta = {**node.meta, "changes_layout": True}
    return copy


def _is_link(node: Node) -> bool:
    form = nodes.form(node)
    if form is None or len(form.shape) != 4 or not form.is_dense_in(range(4)):
        return False
    if nodes.has_uncertain_layout(node):
        return False
    if node.target is convolution:
        return bool(nodes.example(node.args[1]).dim() == 4)
    return node.target is max_pool or (nodes.calls(node, *_KEEP_LAYOUT) and not nodes.writes(node))
