"""Replaces linear layers, convolutions, max pooling and layer norms with primcache's."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from primcache.models import layers
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.ops import normalization
from primcache.ops.arguments import integers

_NORM = ("input", "normalized_shape", "weight", "bias", "eps")


def lower_layers(graph: Graph) -> None:
    for node in list(graph.nodes):
        if node._erased or nodes.form(node) is None:
            continue
        if calls(node, "linear"):
            _linear(node)
        elif node.target is torch.addmm:
            _addmm(node)
        elif calls(node, "conv1d", "conv2d", "conv3d"):
            _convolution(node)
        elif node.target is F.layer_norm:
            bound = nodes.bind(node, *_NORM[:2], weight=None, bias=None, eps=1e-5)
            if bound:
                nodes.replace(node, normalization.layer_norm, *(bound[name] for name in _NORM))
        elif node.target is F.max_pool2d:
            _max_pool(node)


def _rank(node: object) -> int | None:
    form = nodes.form(node)
    return form and len(form.shape)


def _linear(node: Node) -> None:
    bound = nodes.bind(node, "input", "weight", bias=None)
    if bound and _rank(bound["weight"]) == 2:
        nodes.replace(node, layers.linear, bound["input"], bound["weight"], bound["bias"])


def _addmm(node: Node) -> None:
    """GPT-2's linear layer: its rows are folded by one view, and unfolded by another."""
    bound = nodes.bind(node, "input", "mat1", "mat2")
    if not bound or _rank(bound["input"]) != 1:
        return
    bias, folded, weight = bound["input"], bound["mat1"], bound["mat2"]
    unfolded = nodes.only_user(node)
    if unfolded and _only_folds_rows(folded, node, unfolded):
        nodes.replace(unfolded, layers.linear, folded.args[0], weight, bias, True)
        nodes.erase_unused(node, folded)
    else:
        nodes.replace(node, layers.linear, folded, weight, bias, True)


def _only_folds_rows(folded: Node, product: Node, unfolded: Node) -> bool:
    if not (calls(folded, "view") and calls(unfolded, "view")):
        return False
    examples = [nodes.example(node) for node in (folded.args[0], folded, product, unfolded)]
    source, rows, result, final = examples
    return (
        source.dtype == rows.dtype
        and result.dtype == final.dtype
        and source.dim() > 0
        and statically_known_true(source.shape[-1] == rows.shape[-1])
        and statically_known_true(sym_eq(final.shape, (*source.shape[:-1], result.shape[-1])))
        and nodes.can_move_to(product, unfolded)
    )


def _convolution(node: Node) -> None:
    geometry = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    bound = nodes.bind(node, "input", "weight", bias=None, **geometry)
    if bound:
        operands = bound["input"], bound["weight"], bound["bias"]
        nodes.replace(node, layers.convolution, *operands, tuple(bound[name] for name in geometry))


def _max_pool(node: Node) -> None:
    plain = {"dilation": 1, "ceil_mode": False, "return_indices": False}
    bound = nodes.bind(node, "input", "kernel_size", stride=None, padding=0, **plain)
    if not bound or node.all_input_nodes != [bound["input"]] or _rank(node) != 4:
        return
    if all(bound[name] == value for name, value in plain.items()):
        given = bound["kernel_size"], bound["stride"] or bound["kernel_size"], bound["padding"]
        pairs = ((integers("max_pool2d", value) * 2)[:2] for value in given)
        nodes.replace(node, layers.max_pool, bound["input"], *pairs)
