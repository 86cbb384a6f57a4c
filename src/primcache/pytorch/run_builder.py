"""Works out a `Run` by making its calls on stand-ins: tensors that have no data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from primcache.core.binding import Binding, Signature
from primcache.core.cache import plans
from primcache.core.errors import Unsupported, require
from primcache.core.front import Known
from primcache.core.layout import Meta
from primcache.core.operator import Operator
from primcache.core.steps import ABSENT, Place
from primcache.pytorch import arena
from primcache.pytorch.compat import flags, storage_id
from primcache.pytorch.dispatch import make_known
from primcache.pytorch.packing import PackedWeight, operand_of
from primcache.pytorch.run import Link, Output, Run
from primcache.pytorch.tensors import meta_of, torch_dtype


class _Origin(NamedTuple):
    kind: Literal["given", "weight", "result"]
    number: int
    offset: int = 0


class _Call(NamedTuple):
    binding: Binding
    known: Known
    operands: list[_Origin | None]
    destination: _Origin | None

    @property
    def new_bytes(self) -> int:
        return 0 if self.destination else self.binding.problem.result.span


class RunBuilder:
    """Raises `Unsupported`, at any step, if the calls need torch between them.

    A stand-in may be passed on as it is, or as any view of it. After `finish`, a tensor or a call
    may be given again under its number, for another run. Its stand-in stays the same object
    unless its layout changes, and then all that read it must be given again too.
    """

    def __init__(self, threads: int, keeps_to_onednn: bool) -> None:
        self._threads, self._keeps_to_onednn = threads, keeps_to_onednn
        self._given = 0
        self._weights: dict[tuple[int, int], int] = {}
        self._calls: dict[int, _Call] = {}
        self._stand_ins: dict[_Origin, tuple[Meta, Tensor]] = {}
        # By storage. The stand-in is held so that no other storage gets its address.
        self._origins: dict[int, _Origin] = {}
        # Those of the latest run, for as long as their places hold.
        self._links: list[Link] = []
        self._kept: dict[int, int] = {}
        self._arena_bytes = 0

    def given(self, tensor: Tensor, number: int | None = None) -> Tensor:
        """The stand-in for one of the tensors that each run will be given; by default the next."""
        number = self._given if number is None else number
        self._given = max(self._given, number + 1)
        return self._stand_in(meta_of(tensor), _Origin("given", number))

    def call(
        self,
        op: Operator,
        operands: Sequence[Any],
        attributes: tuple[Any, ...],
        number: int | None = None,
        destination: Tensor | None = None,
    ) -> Tensor:
        """The stand-in for a call's result. A packed operand is the next weight of each run.

        `destination` is the stand-in of a given tensor, which has the result's layout.
        """
        number = len(self._calls) if number is None else number
        origins = [
            _Origin("weight", self._weights.setdefault((number, slot), len(self._weights)))
            if isinstance(operand, PackedWeight)
            else self._origin(operand)
            for slot, operand in enumerate(operands)
        ]
        new = _Call(*self._bind(op, operands, attributes), origins, self._origin(destination))
        old, self._calls[number] = self._calls.get(number), new
        is_alike = old and old[2:] == new[2:]
        if (
            self._links
            and old
            and is_alike
            and (number in self._kept or old.new_bytes == new.new_bytes)
        ):
            self._links[number] = Link(new.binding, new.known, *self._links[number][2:])
        else:
            self._links = []
        if destination is not None:
            return destination
        return self._stand_in(new.binding.problem.result, _Origin("result", number))

    def finish(self, outputs: Sequence[Tensor]) -> Run:
        """The run that returns these stand-ins' values. Other results go to the arena."""
        sources = [self._origin(output) for output in outputs]
        numbers = sorted({origin.number for origin in sources if origin})
        if not self._links or numbers != [*self._kept]:
            self._kept = {number: position for position, number in enumerate(numbers)}
            self._link()

        def output(tensor: Tensor, origin: _Origin | None) -> Output:
            assert origin is not None and origin.kind == "result"  # noqa: PT018
            kept = self._kept[origin.number]
            if tensor is self._stand_ins[_Origin("result", origin.number)][1]:
                return Output(kept)
            return Output(kept, meta_of(tensor), origin.offset // tensor.itemsize)

        metas = [self._links[number].binding.problem.result for number in numbers]
        return Run([*self._links], metas, list(map(output, outputs, sources)), self._arena_bytes)

    def _link(self) -> None:
        results, self._arena_bytes = self._place_results()

        def place(origin: _Origin | None) -> Place:
            if origin is None:
                return ABSENT
            if origin.kind == "result":
                return results[origin.number].after(origin.offset)
            return Place(origin.number + self._given * (origin.kind == "weight"), origin.offset)

        self._links = [
            Link(binding, known, [*map(place, origins)], place(given) if given else result)
            for (binding, known, origins, given), result in zip(
                self._calls.values(), results, strict=True
            )
        ]

    def _place_results(self) -> tuple[list[Place], int]:
        last_read = list(self._calls)
        for reader, call in self._calls.items():
            for origin in call.operands:
                if origin and origin.kind == "result":
                    last_read[origin.number] = reader
        offsets, total = arena.lay_out(
            [
                arena.Lifetime(
                    0 if number in self._kept else call.new_bytes, number, last_read[number]
                )
                for number, call in self._calls.items()
            ]
        )
        first = self._given + len(self._weights)
        places = [Place(first + len(self._kept), offset) for offset in offsets]
        for number, position in self._kept.items():
            places[number] = Place(first + position)
        return places, total

    def _stand_in(self, meta: Meta, origin: _Origin) -> Tensor:
        if old := self._stand_ins.get(origin):
            if old[0] == meta:
                return old[1]
            del self._origins[storage_id(old[1])]
        tensor = torch.empty_strided(
            meta.shape, meta.strides, dtype=torch_dtype(meta.dtype), device="meta"
        )
        self._stand_ins[origin] = meta, tensor
        self._origins[storage_id(tensor)] = origin
        return tensor

    def _origin(self, operand: object) -> _Origin | None:
        if operand is None:
            return None
        origin = self._origins.get(storage_id(operand)) if isinstance(operand, Tensor) else None
        if origin is None or not isinstance(operand, Tensor):
            raise Unsupported("unimplemented", "an operand is no view of a stand-in")
        offset = int(operand.storage_offset()) * operand.itemsize
        return origin._replace(offset=offset) if offset else origin

    def _bind(
        self, op: Operator, operands: Sequence[Any], attributes: tuple[Any, ...]
    ) -> tuple[Binding, Known]:
        described = tuple(map(operand_of, operands))
        signature = Signature(op, described, attributes, self._threads, self._keeps_to_onednn)
        key = signature, flags()
        found = plans.derived.get(key)
        if found is None:
            new = Binding(signature)
            found = plans.derived[key] = new, make_known(new)
        binding, known = found
        if binding.refusal:
            raise Unsupported(*binding.refusal)
        _, stages, computed, format, *_ = binding.solution
        unpacks = PackedWeight in map(type, operands) and not format
        require(not (any(stages) or computed or unpacks), "torch has a part in the call")
        return binding, known
