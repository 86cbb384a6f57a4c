"""A run: calls that cross into the native layer once, with their intermediate results in an arena.

Each call keeps its own plan, outcome and event, and gives the bits that it gives alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from primcache.core.binding import Binding
from primcache.core.front import Known, Links, front
from primcache.core.layout import Meta
from primcache.core.operator import Packed
from primcache.core.steps import Place
from primcache.pytorch import arena, compat
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.repair import repair
from primcache.pytorch.stand_in import StandIn
from primcache.pytorch.tensors import form_of, over


class Bound(NamedTuple):
    binding: Binding
    known: Known
    result: Meta


class Link(NamedTuple):
    """A call. Slots count the given tensors, the packed weights, the kept results and the arena.

    A place's offset is an index into the wiring's `offsets`.
    """

    kind: int
    """Calls of one kind have one binding."""
    places: Sequence[Place]
    """Of the four operands and the result."""


class Wiring(NamedTuple):
    """All of a run that no size changes. A layout is given by its number."""

    links: Sequence[Link]
    native: Links
    weights: Sequence[int]
    """The kind of the call that reads each."""
    kept: Sequence[int]
    """The layout of each result that is not in the arena."""
    outputs: Sequence[tuple[int, int | None]]
    """Which of the kept results each is or is a view of, and the layout of a view."""
    blocks: Sequence[Sequence[int]]
    """For each block of the arena, the layouts of the results that take turns in it."""
    offsets: Sequence[tuple[int, int]]
    """A block, or 0 outside the arena, and the layout of a tensor there."""


class Run:
    """Holds no tensor and no plan, and is safe on any number of threads. A `Template` makes it."""

    def __init__(self, wiring: Wiring, bound: Sequence[Bound], layouts: Sequence[StandIn]) -> None:
        self._wiring, self._bound = wiring, bound
        self._known = tuple([each.known for each in bound])
        formats = [each.binding.solution.format for each in bound]
        self._formats = [format for kind in wiring.weights if (format := formats[kind])]
        forms = {number: form_of(layouts[number].meta) for number in set(wiring.kept)}
        self._kept = [forms[number] for number in wiring.kept]
        self._views = [
            (kept, None if number is None else layouts[number]) for kept, number in wiring.outputs
        ]
        sizes = (max(layouts[each].meta.span for each in block) for block in wiring.blocks)
        *starts, self._arena_bytes = accumulate(map(arena.aligned, sizes), initial=0)
        starts = starts or [0]
        self._offsets = tuple(starts[block] + layouts[at].offset for block, at in wiring.offsets)

    def __call__(self, tensors: Sequence[Tensor], weights: Sequence[PackedWeight]) -> list[Tensor]:
        """Takes tensors and weights like those that it was made for. Only destinations change."""
        packed = list(map(PackedWeight._buffer, weights, self._formats))
        results = [compat.allocate(*form) for form in self._kept]
        with arena.borrow(self._arena_bytes) as memory:
            held = [*tensors, *packed, *results, memory]
            front.perform_run(
                self._wiring.native,
                self._known,
                self._offsets,
                held,
                lambda at: self._repair(self._wiring.links[at], held, [*tensors, *weights]),
            )
        return [view.of(results[kept]) if view else results[kept] for kept, view in self._views]

    def _repair(self, link: Link, held: Sequence[Tensor], given: Sequence[object]) -> None:
        def tensor_at(place: Place, meta: Meta) -> Tensor:
            base = held[place.slot]
            start = int(base.storage_offset()) * base.itemsize + self._offsets[place.offset]
            return over(base.untyped_storage(), start // meta.dtype.itemsize, meta)

        binding, _, result = self._bound[link.kind]
        operands = [
            given[place.slot]
            if isinstance(operand, Packed)
            else tensor_at(place, operand)
            if isinstance(operand, Meta)
            else None
            for place, operand in zip(link.places, binding.signature.operands, strict=False)
        ]
        repair(binding, operands, tensor_at(link.places[-1], result))
