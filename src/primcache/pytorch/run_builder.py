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


class RunBuilder:
    """Raises `Unsupported`, at any step, if the calls need torch between them.

    A stand-in may be passed on as it is, or as any view of it.
    """

    def __init__(self, threads: int, keeps_to_onednn: bool) -> None:
        self._threads, self._keeps_to_onednn = threads, keeps_to_onednn
        self._given = self._weights = 0
        self._calls: list[tuple[Binding, Known, list[_Origin | None]]] = []
        # By storage. The stand-in is held so that no other storage gets its address.
        self._origins: dict[int, tuple[_Origin, Tensor]] = {}

    def given(self, tensor: Tensor) -> Tensor:
        """The stand-in for the next of the tensors that each run will be given."""
        self._given += 1
        return self._stand_in(meta_of(tensor), _Origin("given", self._given - 1))

    def call(self, op: Operator, operands: Sequence[Any], attributes: tuple[Any, ...]) -> Tensor:
        """The stand-in for a call's result. A packed operand is the next weight of each run."""
        binding, known = self._bind(op, operands, attributes)
        self._calls.append((binding, known, [self._origin(operand) for operand in operands]))
        return self._stand_in(binding.problem.result, _Origin("result", len(self._calls) - 1))

    def finish(self, outputs: Sequence[Tensor]) -> Run:
        """The run that returns these stand-ins' values. Other results go to the arena."""
        sources = [self._origin(output) for output in outputs]
        kept = sorted({origin.number for origin in sources if origin})
        results, arena_bytes = self._place_results(kept)

        def place(origin: _Origin | None) -> Place:
            if origin is None:
                return ABSENT
            if origin.kind == "result":
                return results[origin.number].after(origin.offset)
            return Place(origin.number + self._given * (origin.kind == "weight"), origin.offset)

        def output(tensor: Tensor, origin: _Origin | None) -> Output:
            assert origin is not None and origin.kind == "result"  # noqa: PT018
            whole = Output(kept.index(origin.number))
            if tensor is self._origins[storage_id(tensor)][1]:
                return whole
            return whole._replace(view=meta_of(tensor), offset=origin.offset // tensor.itemsize)

        links = [
            Link(binding, known, list(map(place, origins)), result)
            for (binding, known, origins), result in zip(self._calls, results, strict=True)
        ]
        metas = [links[number].binding.problem.result for number in kept]
        return Run(links, metas, list(map(output, outputs, sources)), arena_bytes)

    def _place_results(self, kept: list[int]) -> tuple[list[Place], int]:
        last_read = list(range(len(self._calls)))
        for reader, (*_, origins) in enumerate(self._calls):
            for origin in origins:
                if origin and origin.kind == "result":
                    last_read[origin.number] = reader
        offsets, total = arena.lay_out(
            [
                arena.Lifetime(
                    0 if number in kept else binding.problem.result.span, number, last_read[number]
                )
                for number, (binding, *_) in enumerate(self._calls)
            ]
        )
        first = self._given + self._weights
        places = [Place(first + len(kept), offset) for offset in offsets]
        for position, number in enumerate(kept):
            places[number] = Place(first + position)
        return places, total

    def _stand_in(self, meta: Meta, origin: _Origin) -> Tensor:
        tensor = torch.empty_strided(
            meta.shape, meta.strides, dtype=torch_dtype(meta.dtype), device="meta"
        )
        self._origins[storage_id(tensor)] = origin, tensor
        return tensor

    def _origin(self, operand: object) -> _Origin | None:
        if operand is None:
            return None
        if isinstance(operand, PackedWeight):
            self._weights += 1
            return _Origin("weight", self._weights - 1)
        if not isinstance(operand, Tensor) or storage_id(operand) not in self._origins:
            raise Unsupported("unimplemented", "an operand is no view of a stand-in")
        origin, _ = self._origins[storage_id(operand)]
        return origin._replace(offset=int(operand.storage_offset()) * operand.itemsize)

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
