"""Writes a ``cat`` into a program, as a room that its parts fill.

A step that makes some of an image's channels writes them straight to their place. The other parts
are copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from primcache.core.layout import Dims, channels_last_order
from primcache.core.program import NOTHING, Kind, Value
from primcache.models.graph.nodes import example
from primcache.models.programs import glue
from primcache.models.programs.values import Values, inverse, order_of
from primcache.ops.decoder import CAT


class Joins:
    def __init__(self, values: Values, steps: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._values = values
        self._rooms: dict[Node, int] = {}
        self._places: dict[Node, tuple[Node, Any]] = {}
        """For a part, the first ``cat`` of channels that has it, and its first channel there."""
        for cat in steps:
            start = 0
            for part in glue.channels_joined_by(cat):
                if part not in outputs:  # which is a tensor of its own
                    self._places.setdefault(part, (cat, start))
                start += example(part).shape[1]

    def place_of(self, node: Node) -> int:
        """Where a step should write a result that has its channels last, if anywhere."""
        if node not in self._places:
            return NOTHING
        cat, start = self._places[node]
        order = channels_last_order(example(cat).dim())
        room = self._values.permuted(self._room_of(cat, order), inverse(order))
        place = self._part(room, 1, start, example(node).shape[1])
        self._values.moved.add(place)
        return place

    def concatenate(self, cat: Node, parts: Sequence[int], dim: int) -> int:
        """Parts that have their channels last are joined that way."""
        values, rank = self._values, example(cat).dim()
        is_last = glue.channels_joined_by(cat) and not values.moved.isdisjoint(parts)
        order = channels_last_order(rank) if is_last else tuple(range(rank))
        dim, parts = order.index(dim % rank), [values.permuted(it, order) for it in parts]
        whole = room = self._room_of(cat, order)
        start, most = 0, len(CAT.operands)
        for first in range(0, len(parts), most):
            joined = parts[first : first + most]
            length = sum(values.shapes[part][dim] for part in joined)
            place = room if joined == parts else self._part(room, dim, start, length)
            call = values.joined(cat, Kind.CALL, joined, dim, destination=place)
            filled = values.add(call, values.shapes[place])
            whole, start = filled if place == room else room, start + length
        if order != order_of(cat):
            values.moved.add(whole)
        return values.permuted(whole, inverse(order))

    def _room_of(self, cat: Node, order: Dims) -> int:
        """It is contiguous, and has the result's dimensions in this order."""
        if cat not in self._rooms:
            step = self._values.step(cat, CAT, (), (), is_glue=True)
            room = Value(Kind.ROOM, (), (), step)
            self._rooms[cat] = self._values.add(room, [example(cat).shape[dim] for dim in order])
        return self._rooms[cat]

    def _part(self, whole: int, dim: int, start: Any, length: Any) -> int:
        shape = list(self._values.shapes[whole])
        starts = [0] * len(shape)
        shape[dim], starts[dim] = length, start
        return self._values.arranged(whole, shape, range(len(shape)), [1] * len(shape), starts)
