"""torch's own nodes that a program can take over between two layers, with the same bits.

They stay in the graph as they are, so outside a program torch computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from primcache.core.dtypes import FLOATS
from primcache.core.front import MOST_LOOPS
from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls, example
from primcache.ops.binary import ADD, MUL
from primcache.ops.borders import MODES, PAD
from primcache.ops.decoder import CAT, INDEX_COPY, SCALE


def call_of(node: Node) -> Callable[..., Call] | None:
    """What gives the node's call in a program, from the node's own arguments."""
    if not (_is_plain(node, node) and nodes.is_inferred(node)):
        return None
    if calls(node, "cat"):
        return _cat if _joins_tensors(node) else None
    if calls(node, "pad"):
        return _pad if _adds_a_border(node) else None
    if node.kwargs or not node.args or not _is_plain(node.args[0], node):
        return None
    if calls(node, "index_copy_"):
        return _index_copy if _updates_an_input(node) else None
    if not calls(node, "add", "mul") or len(node.args) != 2:
        return None
    if _is_plain(node.args[1], node):
        return _add if calls(node, "add") else _mul
    is_number = isinstance(example(node.args[1]), float | torch.SymFloat)
    return _scale if is_number and calls(node, "mul") else None


def writes(node: Node) -> bool:
    """Whether a step writes to its first argument, which is an input."""
    return calls(node, "index_copy_")


def channels_joined_by(node: Node) -> list[Node]:
    """The parts of a ``cat`` along the channels of images. Empty for any other step."""
    bound = calls(node, "cat") and nodes.bind(node, "tensors", dim=0)
    if not bound or example(node).dim() < 3 or bound["dim"] % example(node).dim() != 1:
        return []
    return [part for part in bound["tensors"] if not _is_void(example(part))]


def _is_plain(value: Any, result: Node) -> bool:
    form = nodes.form(value)
    if form is None or form.dtype not in FLOATS or example(value).dtype != example(result).dtype:
        return False
    return 0 < len(form.shape) <= MOST_LOOPS and form.numel > 0


def _joins_tensors(node: Node) -> bool:
    bound = nodes.bind(node, "tensors", dim=0)
    if not bound or not isinstance(bound["tensors"], list | tuple) or type(bound["dim"]) is not int:
        return False
    parts = bound["tensors"]
    have_dtype = all(example(part).dtype == example(node).dtype for part in parts)
    return have_dtype and all(_is_void(example(it)) or _is_plain(it, node) for it in parts)


def _adds_a_border(node: Node) -> bool:
    bound = nodes.bind(node, "input", "pad", mode="constant", value=None)
    if not (bound and bound["mode"] in MODES and _is_plain(bound["input"], node)):
        return False
    amounts = bound["pad"]
    is_listed = isinstance(amounts, list | tuple) and not any(map(nodes.is_tensor, amounts))
    return is_listed and len(amounts) == 2 * (example(node).dim() - 2)


def _is_void(tensor: Any) -> bool:
    """An empty cache has one dimension, whatever the rank of what is added to it."""
    return tuple(map(nodes.hint, tensor.shape)) == (0,)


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


def _add(first: Any, second: Any) -> Call:
    return ADD, (first, second), (1,)


def _mul(first: Any, second: Any) -> Call:
    return MUL, (first, second), ()


def _scale(input: Any, factor: float) -> Call:
    return SCALE, (input,), (factor,)


def _cat(tensors: Sequence[Any], dim: int = 0) -> Call:
    """It may have more parts than one step takes."""
    return CAT, [part for part in tensors if not _is_void(part)], (dim,)


def _pad(input: Any, pad: Sequence[Any], mode: str, value: object = None) -> Call:
    return PAD, (input,), (pad, mode)


def _index_copy(cache: Any, dim: int, index: Any, source: Any) -> Call:
    return INDEX_COPY, (index, source), (dim, cache.shape)
