"""torch's own nodes that a run can take over between two layers, with the same bits.

They stay in the graph as they are, so outside a run torch computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from primcache.core.dtypes import FLOATS
from primcache.core.operator import Call
from primcache.kernels.rotary import RANK
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls, example
from primcache.ops.binary import ADD, MUL
from primcache.ops.decoder import CAT, INDEX_COPY, SCALE
from primcache.pytorch.stand_in import StandIn


def call_of(node: Node) -> Callable[..., Call] | None:
    """What gives the node's call in a run, from the node's own arguments."""
    if not _is_plain(node, node) or example(node).requires_grad:
        return None
    if calls(node, "cat"):
        return _cat if _joins_two(node) else None
    if node.kwargs or not node.args or not _is_plain(node.args[0], node):
        return None
    if calls(node, "contiguous"):
        return None if nodes.shares_memory(node, node.args[0]) else _copy
    if calls(node, "index_copy_"):
        return index_copy if _updates_an_input(node) else None
    if not calls(node, "add", "mul") or len(node.args) != 2:
        return None
    if _is_plain(node.args[1], node):
        return _add if calls(node, "add") else _mul
    is_number = isinstance(example(node.args[1]), float | torch.SymFloat)
    return _scale if is_number and calls(node, "mul") else None


def _is_plain(value: Any, result: Node) -> bool:
    form = nodes.form(value)
    if form is None or form.dtype not in FLOATS or example(value).dtype != example(result).dtype:
        return False
    return len(form.shape) <= RANK and form.strides[-1:] == (1,) and form.numel > 0


def _joins_two(node: Node) -> bool:
    bound = nodes.bind(node, "tensors", dim=0)
    if not bound or not isinstance(bound["tensors"], list | tuple) or len(bound["tensors"]) != 2:
        return False
    first, second = bound["tensors"]
    # An empty cache has one dimension, whatever the rank of what is added to it.
    form = nodes.form(first)
    is_empty = form and form.shape == (0,) and example(first).dtype == example(node).dtype
    return bool(is_empty or _is_plain(first, node)) and _is_plain(second, node)


def _updates_an_input(node: Node) -> bool:
    if node.users or len(node.args) != 4:
        return False
    cache: Any
    cache, _, index, source = node.args
    if nodes.shares_memory(cache, source) or not _is_plain(source, node):
        return False
    form = nodes.form(cache)
    is_dense = form is not None and form.is_dense_in(range(len(form.shape)))
    return (
        is_dense
        and example(index).dim() == 1
        and (cache.op == "placeholder" or calls(cache, "zeros"))
    )


def _add(first: StandIn, second: StandIn) -> Call:
    return ADD, (first, second), (1,)


def _mul(first: StandIn, second: StandIn) -> Call:
    return MUL, (first, second), ()


def _scale(input: StandIn, factor: float) -> Call:
    return SCALE, (input,), (factor,)


def _copy(input: StandIn) -> Call:
    return CAT, (None, input), (0,)


def _cat(tensors: Sequence[StandIn], dim: int = 0) -> Call:
    first, second = tensors
    return CAT, (None if first.shape == (0,) else first, second), (dim,)


def index_copy(cache: StandIn, dim: int, index: StandIn, source: StandIn) -> Call:
    """The one call that writes to an input, which is its first argument."""
    return INDEX_COPY, (index, source), (dim, cache.shape)
