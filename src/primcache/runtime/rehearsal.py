"""Works out a `CallSequence` by making its calls on stand-ins: tensors that have no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from primcache.runtime import arena, native, recipe
from primcache.runtime.errors import Unsupported
from primcache.runtime.layout import Meta
from primcache.runtime.operator import Operator
from primcache.runtime.packing import PackedWeight
from primcache.runtime.program import Place
from primcache.runtime.recipe import Recipe, operand_of
from primcache.runtime.sequence import CallSequence, Link, Output


class _Origin(NamedTuple):
    kind: Literal["given", "weight", "result"]
    number: int
    offset: int = 0


class Rehearsal:
    """Raises `Unsupported`, at any step, if the calls need torch between them.

    A stand-in may be passed on as it is, or as any view of it.
    """

    def __init__(self) -> None:
        self._threads = torch.get_num_threads()
        self._given = self._weights = 0
        self._calls: list[tuple[Recipe, list[_Origin | None]]] = []
        # By storage. The stand-in is held so that no other storage gets its address.
        self._origins: dict[int, tuple[_Origin, Tensor]] = {}
        self._kernels: list[native.Kernel] = []

    def given(self, tensor: Tensor) -> Tensor:
        """The stand-in for the next of the tensors that each run will be given."""
        self._given += 1
        return self._stand_in(Meta.of(tensor), _Origin("given", self._given - 1))

    def call(self, op: Operator, operands: Sequence[Any], attributes: tuple[Any, ...]) -> Tensor:
        """The stand-in for a call's result. A packed operand is the next weight of each run."""
        found = self._recipe(op, operands, attributes)
        self._calls.append((found, [self._origin(operand) for operand in operands]))
        return self._stand_in(found.result, _Origin("result", len(self._calls) - 1))

    def finish(self, outputs: Sequence[Tensor]) -> CallSequence:
        """The sequence that returns these stand-ins' values. Other results go to the arena."""
        sources = [self._origin(output) for output in outputs]
        kept = sorted({origin.number for origin in sources if origin})
        results, arena_bytes = self._place_results(kept)

        def place(origin: _Origin | None) -> Place:
            if origin is None:
                return Place(0)
            if origin.kind == "result":
                return results[origin.number].after(origin.offset)
            return Place(origin.number + self._given * (origin.kind == "weight"), origin.offset)

        def output(tensor: Tensor, origin: _Origin | None) -> Output:
            assert origin is not None and origin.kind == "result"  # noqa: PT018
            whole = Output(kept.index(origin.number))
            if tensor is self._origins[tensor.untyped_storage()._cdata][1]:
                return whole
            return whole._replace(view=Meta.of(tensor), offset=origin.offset // tensor.itemsize)

        links = [
            Link(found, list(map(place, origins)), result)
            for (found, origins), result in zip(self._calls, results, strict=True)
        ]
        metas = [links[number].recipe.result for number in kept]
        return CallSequence(links, metas, list(map(output, outputs, sources)), arena_bytes)

    def _place_results(self, kept: list[int]) -> tuple[list[Place], int]:
        last_read = list(range(len(self._calls)))
        for reader, (_, origins) in enumerate(self._calls):
            for origin in origins:
                if origin and origin.kind == "result":
                    last_read[origin.number] = reader
        offsets, total = arena.lay_out(
            [
                arena.Lifetime(
                    0 if number in kept else found.result.span, number, last_read[number]
                )
                for number, (found, _) in enumerate(self._calls)
            ]
        )
        first = self._given + self._weights
        places = [Place(first + len(kept), offset) for offset in offsets]
        for position, number in enumerate(kept):
            places[number] = Place(first + position)
        return places, total

    def _stand_in(self, meta: Meta, origin: _Origin) -> Tensor:
        tensor = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device="meta")
        self._origins[tensor.untyped_storage()._cdata] = origin, tensor
        return tensor

    def _origin(self, operand: object) -> _Origin | None:
        if operand is None:
            return None
        if isinstance(operand, PackedWeight):
            self._weights += 1
            return _Origin("weight", self._weights - 1)
        if not isinstance(operand, Tensor) or operand.untyped_storage()._cdata not in self._origins:
            raise Unsupported("unimplemented", "an operand is no view of a stand-in")
        origin, _ = self._origins[operand.untyped_storage()._cdata]
        return origin._replace(offset=int(operand.storage_offset()) * operand.itemsize)

    def _recipe(self, op: Operator, operands: Sequence[Any], attributes: tuple[Any, ...]) -> Recipe:
        signature = (Rehearsal, op, attributes, self._threads, *map(operand_of, operands))
        found = recipe.known.get(signature)
        if found is None:
            found = Recipe(op, operands, attributes, None, self._threads)
            found.refusal = found.refusal or self._obstacle(found, operands)
            recipe.remember(signature, found)
        if found.refusal:
            raise Unsupported(*found.refusal)
        return found

    def _obstacle(self, found: Recipe, operands: Sequence[Any]) -> tuple[str, str] | None:
        lowering = found.lowering
        unpacks = PackedWeight in map(type, operands) and not lowering.packing
        if any(lowering.stages) or lowering.computed or lowering.slower or unpacks:
            return "unimplemented", "torch has a part in the call"
        assert lowering.work is not None
        # A refusal must come now: once a run has begun, earlier calls have been counted.
        try:
            steps = lowering.work.program().steps
            self._kernels += [native.choose(step.problem) for step in steps if step.problem]
        except Unsupported as refusal:
            return refusal.reason, refusal.detail
        return None
