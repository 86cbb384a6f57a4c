"""A run: calls that cross into the native layer once, with their intermediate results in an arena.

Each call keeps its own plan, outcome and event, and gives the bits that it gives alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from primcache.core.binding import Binding
from primcache.core.front import Known, front
from primcache.core.layout import Meta
from primcache.core.operator import Packed
from primcache.core.steps import ABSENT, RESULT, Place
from primcache.pytorch import arena, compat
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.repair import repair
from primcache.pytorch.tensors import form_of, over


class Link(NamedTuple):
    """A call. Slots count the given tensors, the packed weights, the kept results and the arena."""

    binding: Binding
    known: Known
    operands: Sequence[Place]
    result: Place


class Output(NamedTuple):
    kept: int
    """Which of the kept results it is, or is a view of."""
    view: Meta | None = None
    offset: int = 0
    """In elements."""


class Run:
    """Holds no tensor and no plan, and is safe on any number of threads. `RunBuilder` makes it."""

    def __init__(
        self,
        links: Sequence[Link],
        kept: Sequence[Meta],
        outputs: Sequence[Output],
        arena_bytes: int,
    ) -> None:
        self._links, self._outputs, self._arena_bytes = links, outputs, arena_bytes
        self._kept = [form_of(meta) for meta in kept]
        self._formats = [format for link in links if (format := link.binding.solution.format)]
        self._native = front.link_run(
            [
                (known, *operands, *[ABSENT] * (RESULT.slot - len(operands)), result)
                for _, known, operands, result in links
            ]
        )

    def __call__(self, tensors: Sequence[Tensor], weights: Sequence[PackedWeight]) -> list[Tensor]:
        """Takes tensors and weights like those that it was built for. Only destinations change."""
        packed = list(map(PackedWeight._buffer, weights, self._formats))
        results = [compat.allocate(*form) for form in self._kept]
        with arena.borrow(self._arena_bytes) as memory:
            held = [*tensors, *packed, *results, memory]
            front.perform_run(
                self._native, held, lambda at: _repair(self._links[at], held, [*tensors, *weights])
            )
        return [
            results[kept].as_strided(view.shape, view.strides, offset) if view else results[kept]
            for kept, view, offset in self._outputs
        ]


def _repair(link: Link, held: Sequence[Tensor], given: Sequence[object]) -> None:
    binding = link.binding
    operands = [
        given[place.slot]
        if isinstance(operand, Packed)
        else _tensor_at(place, operand, held)
        if isinstance(operand, Meta)
        else None
        for place, operand in zip(link.operands, binding.signature.operands, strict=True)
    ]
    repair(binding, operands, _tensor_at(link.result, binding.problem.result, held))


def _tensor_at(place: Place, meta: Meta, held: Sequence[Tensor]) -> Tensor:
    base = held[place.slot]
    offset = (int(base.storage_offset()) * base.itemsize + place.offset) // meta.dtype.itemsize
    return over(base.untyped_storage(), offset, meta)
