"""Runs a list of calls in one crossing, with their intermediate results in a reused arena.

Each call keeps its own plan, outcome and event, and gives the bits that it gives alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from primcache.runtime import arena, describe, native, observers, settings
from primcache.runtime.cache import Resolution, plans
from primcache.runtime.layout import Meta, allocate
from primcache.runtime.operator import Packed
from primcache.runtime.packing import PackedWeight
from primcache.runtime.program import Place
from primcache.runtime.recipe import Recipe
from primcache.runtime.repair import repair


class Link(NamedTuple):
    """A call. Slots count the given tensors, the packed weights, the kept results and the arena."""

    recipe: Recipe
    operands: Sequence[Place]
    result: Place


class Output(NamedTuple):
    kept: int
    """Which of the kept results it is, or is a view of."""
    view: Meta | None = None
    offset: int = 0
    """In elements."""


class CallSequence:
    """Holds no tensor and no plan, and is safe on any number of threads. A `Rehearsal` makes it."""

    def __init__(
        self,
        links: Sequence[Link],
        kept: Sequence[Meta],
        outputs: Sequence[Output],
        arena_bytes: int,
    ) -> None:
        self._links, self._kept, self._outputs = links, kept, outputs
        self._arena_bytes = arena_bytes
        self._recipes = [link.recipe for link in links]
        self._packings = [each.lowering.packing for each in self._recipes if each.lowering.packing]
        self._native = native.Links([(link.operands, link.result) for link in links])

    def run(self, tensors: Sequence[Tensor], weights: Sequence[PackedWeight]) -> list[Tensor]:
        """Takes tensors and weights like those of the rehearsal, and writes to none of them."""
        config = settings.current()
        packed = list(map(PackedWeight._buffer, weights, self._packings))
        results = [allocate(*meta) for meta in self._kept]
        with arena.borrow(self._arena_bytes) as memory:
            held = [*tensors, *packed, *results, memory]
            resolutions = [plans.resolve(recipe, False, config) for recipe in self._recipes]
            seconds = self._native.run(
                [resolution.plan for resolution in resolutions],
                list(map(Tensor.const_data_ptr, held)),  # type: ignore[attr-defined]
                lambda index: _repair(self._links[index], held, [*tensors, *weights]),
            )
        if observers.listening:
            _publish(self._recipes, resolutions, seconds)
        return [
            results[kept].as_strided(view.shape, view.strides, offset) if view else results[kept]
            for kept, view, offset in self._outputs
        ]


def _repair(link: Link, held: Sequence[Tensor], given: Sequence[object]) -> None:
    recipe = link.recipe
    operands = [
        given[place.slot]
        if isinstance(operand, Packed)
        else _tensor_at(place, operand, held)
        if isinstance(operand, Meta)
        else None
        for place, operand in zip(link.operands, recipe.operands, strict=True)
    ]
    repair(recipe.op, operands, recipe.attributes, _tensor_at(link.result, recipe.result, held))


def _tensor_at(place: Place, meta: Meta, held: Sequence[Tensor]) -> Tensor:
    base = held[place.slot]
    offset = (base.storage_offset() * base.itemsize + place.offset) // meta.dtype.itemsize
    tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
    return tensor.set_(base.untyped_storage(), offset, meta.shape, meta.strides)


def _publish(
    recipes: Sequence[Recipe], resolutions: Sequence[Resolution], seconds: Sequence[float]
) -> None:
    for recipe, resolution, spent in zip(recipes, resolutions, seconds, strict=True):
        event = describe.onednn_event(recipe, resolution, resolution.seconds + spent)
        observers.publish(event, resolution.evicted)
