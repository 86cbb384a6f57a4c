"""Works out a `Run` by making its calls on stand-ins, which have a layout and no data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from primcache.core.binding import Binding, Signature
from primcache.core.cache import plans
from primcache.core.errors import Unsupported, require
from primcache.core.front import Known
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Operand, Operator, Packed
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


class StandIn(NamedTuple):
    """Where a tensor of each run comes from, and how it lies."""

    origin: _Origin
    meta: Meta

    @property
    def shape(self) -> Dims:
        return self.meta.shape

    def viewed(self, view: Callable[[Tensor], Any]) -> Any:
        """The stand-in for a view, or a list of them for several."""
        base = torch.empty_strided(
            *self.meta[:2], dtype=torch_dtype(self.meta.dtype), device="meta"
        )

        def stand_in(tensor: Tensor) -> StandIn:
            require(storage_id(tensor) == storage_id(base), "a view turns out to be a copy")
            offset = self.origin.offset + int(tensor.storage_offset()) * tensor.itemsize
            return StandIn(self.origin._replace(offset=offset), meta_of(tensor))

        views = view(base)
        return stand_in(views) if isinstance(views, Tensor) else [*map(stand_in, views)]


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

    After `finish`, a tensor or a call may be given again under its number, for another run. If its
    stand-in then differs, all that read it must be given again too.
    """

    def __init__(self, threads: int, keeps_to_onednn: bool) -> None:
        self._threads, self._keeps_to_onednn = threads, keeps_to_onednn
        self._given = 0
        self._weights: dict[tuple[int, int], int] = {}
        self._calls: dict[int, _Call] = {}
        # Those of the latest run, for as long as their places hold.
        self._links: list[Link] = []
        self._kept: dict[int, int] = {}
        self._arena_bytes = 0

    def given(self, tensor: Tensor, number: int | None = None) -> StandIn:
        """The stand-in for one of the tensors that each run will be given; by default the next."""
        number = self._given if number is None else number
        self._given = max(self._given, number + 1)
        return StandIn(_Origin("given", number), meta_of(tensor))

    def call(
        self,
        op: Operator,
        operands: Sequence[Any],
        attributes: tuple[Any, ...],
        number: int | None = None,
        destination: StandIn | None = None,
    ) -> StandIn:
        """The stand-in for a call's result. A packed operand is the next weight of each run.

        `destination` is the stand-in of a given tensor, which has the result's layout.
        """
        number = len(self._calls) if number is None else number
        origins: list[_Origin | None] = []
        described: list[Operand] = []
        for slot, operand in enumerate(operands):
            origin, meta = operand if type(operand) is StandIn else (None, operand_of(operand))
            if origin is None and operand is not None:
                require(isinstance(operand, PackedWeight), "an operand is no stand-in")
                origin = _Origin(
                    "weight", self._weights.setdefault((number, slot), len(self._weights))
                )
            origins.append(origin)
            described.append(meta)
        binding, known = self._bind(op, tuple(described), attributes)
        new = _Call(binding, known, origins, destination.origin if destination else None)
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
        return destination or StandIn(_Origin("result", number), binding.problem.result)

    def finish(self, outputs: Sequence[StandIn]) -> Run:
        """The run that returns these stand-ins' values. Other results go to the arena."""
        assert all(output.origin.kind == "result" for output in outputs)
        numbers = sorted({output.origin.number for output in outputs})
        if not self._links or numbers != [*self._kept]:
            self._kept = {number: position for position, number in enumerate(numbers)}
            self._link()
        metas = [self._links[number].binding.problem.result for number in numbers]

        def output(origin: _Origin, meta: Meta) -> Output:
            kept = self._kept[origin.number]
            if meta == metas[kept] and not origin.offset:
                return Output(kept)
            return Output(kept, meta, origin.offset // meta.dtype.itemsize)

        return Run([*self._links], metas, [*starmap(output, outputs)], self._arena_bytes)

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

    def _bind(
        self, op: Operator, described: tuple[Operand, ...], attributes: tuple[Any, ...]
    ) -> tuple[Binding, Known]:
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
        unpacks = Packed in map(type, described) and not format
        require(not (any(stages) or computed or unpacks), "torch has a part in the call")
        return binding, known
