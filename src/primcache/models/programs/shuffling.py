"""Writes a shuffle of channels or pixels into a program, as one copy between two views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from primcache.core.layout import channels_last_order
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls, example
from primcache.models.layers.images import shows_its_layout
from primcache.models.programs.values import Values, inverse, order_of

_FACTORS = {
    "pixel_shuffle": "upscale_factor",
    "pixel_unshuffle": "downscale_factor",
    "channel_shuffle": "groups",
}
# With fewer, torch's loops are faster than a general copy.
_LEAST_CHANNELS = 16


class Shuffle(NamedTuple):
    source: Node
    sizes: Sequence[Any]
    """Of a view that splits the source's dimensions."""
    dims: Sequence[Sequence[int]]
    """For each dimension of the result, those of the view that make it up."""


def shuffle_of(node: Node) -> Shuffle | None:
    """None for any other node, and for a shuffle that is better left to torch."""
    name = next((name for name in _FACTORS if calls(node, name)), None)
    bound = name and nodes.bind(node, "input", _FACTORS[name])
    if not (name and bound and nodes.is_inferred(node) and nodes.rank(node) == 4):
        return None
    source, factor = bound["input"], bound[_FACTORS[name]]
    before, after = nodes.form(source), nodes.form(node)
    if not (before and after and after.numel and type(factor) is int):
        return None
    # A trace has every channel shuffle's result contiguous, although eager keeps the layout.
    keeps_layout = shows_its_layout(source, 2) and before.is_dense_in(after.order)
    if min(before.shape[1], after.shape[1]) < _LEAST_CHANNELS or not keeps_layout:
        return None
    batch, channels, height, width = example(source).shape
    _, new_channels, new_height, new_width = example(node).shape
    if name == "pixel_shuffle":
        sizes = [batch, new_channels, factor, factor, height, width]
        return Shuffle(source, sizes, ([0], [1], [4, 2], [5, 3]))
    if name == "pixel_unshuffle":
        sizes = [batch, channels, new_height, factor, new_width, factor]
        return Shuffle(source, sizes, ([0], [1, 3, 5], [2], [4]))
    sizes = [batch, factor, channels // factor, height, width]
    return Shuffle(source, sizes, ([0], [2, 1], [3], [4]))


def add_shuffle(values: Values, node: Node, shuffle: Shuffle, source: int) -> int:
    """The result keeps the layout that the program has given the source."""
    order = channels_last_order(4) if source in values.moved else order_of(node)
    split = values.reshaped(node, source, shuffle.sizes)
    picked = values.permuted(split, tuple(it for dim in order for it in shuffle.dims[dim]))
    shape = [example(node).shape[dim] for dim in order]
    return values.permuted(values.reshaped(node, values.copy(node, picked), shape), inverse(order))
