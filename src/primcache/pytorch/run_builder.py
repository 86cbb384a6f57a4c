"""Records the views and calls of a run, and wires each call to the memory that it uses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from primcache.core.front import front
from primcache.core.operator import Packed
from primcache.core.steps import ABSENT, RESULT, Place
from primcache.pytorch import arena
from primcache.pytorch.run import Link, Wiring
from primcache.pytorch.stand_in import StandIn
from primcache.pytorch.template import Call, Formula, Route, Rule, Template, Term, bind, substituted
from primcache.pytorch.tensors import meta_of


class _Origin(NamedTuple):
    kind: Literal["given", "weight", "result"]
    position: int


class _Tensor(Term):
    """`origin` is the memory that it lies in."""

    __slots__ = ("origin",)

    def __init__(self, number: int, origin: _Origin) -> None:
        self.number, self.origin = number, origin


class _Call(NamedTuple):
    kind: int
    operands: Sequence[_Tensor | None]
    result: _Tensor


class RunBuilder:
    """Raises `Unsupported`, at any step, if the calls need torch between them.

    Arguments may be terms, also inside tuples, lists and slices. All else in them is constant.
    """

    def __init__(self, route: Route) -> None:
        self._route = route
        self._values: list[Any] = []
        self._numbers: dict[object, int] = {}
        self._given: list[int] = []
        self._tensors = 0
        self._weights: list[int] = []
        self._rules: dict[object, Rule] = {}
        self._kinds: dict[object, int] = {}
        self._calls: list[_Call] = []

    def given(self, value: Any) -> Term:
        """The next tensor or number that each run is made for. The run takes only the tensors."""
        if isinstance(value, Tensor):
            origin = _Origin("given", self._tensors)
            term: Term = _Tensor(self._number(StandIn(meta_of(value))), origin)
            self._tensors += 1
        else:
            term = Term(self._number(value))
        self._given.append(term.number)
        return term

    def view(self, function: Callable[..., Any], base: Any, /, *rest: Any, **named: Any) -> Term:
        """What `function` gives of a tensor: a view, or several, or one out of those several."""
        formula = Formula(function, (base, *rest), named)
        key = _key_of(formula)
        if key not in self._rules:
            value = formula.apply(lambda term: self._values[term.number], is_view=True)
            self._rules[key] = Rule(formula, formula.reads(), self._number(value))
        return _Tensor(self._rules[key].number, base.origin)

    def call(
        self, make: Callable[..., Call], positional: Any, named: Any, destination: Any = None
    ) -> Term:
        """The result of the call that `make` gives. A `Packed` operand is each run's next weight.

        `destination` is a given tensor, which has the result's layout.
        """
        formula = Formula(make, positional, named)
        made, key = formula.apply(self._marked, is_view=False), _key_of(formula)
        if key not in self._rules:
            bound = bind(made, self._route)
            self._rules[key] = Rule(
                formula, formula.reads(), self._number(StandIn(bound.result)), bound
            )
        kind = self._kinds.setdefault(key, len(self._kinds))
        operands = []
        for operand in made[1]:
            if type(operand) is Packed:
                operands.append(_Tensor(-1, _Origin("weight", len(self._weights))))
                self._weights.append(kind)
            else:
                operands.append(operand and operand.term)
        new = _Tensor(self._rules[key].number, _Origin("result", len(self._calls)))
        self._calls.append(_Call(kind, operands, destination or new))
        return self._calls[-1].result

    def finish(self, outputs: Sequence[Any]) -> Template:
        """The template of runs that return these terms' values. Other results go to the arena."""
        assert all(output.origin.kind == "result" for output in outputs)
        returned = dict.fromkeys(output.origin.position for output in outputs)
        kept = {position: index for index, position in enumerate(returned)}
        block_of, blocks = self._blocks(kept)
        first_kept = self._tensors + len(self._weights)
        offsets: dict[tuple[int, int], int] = {}

        def place(tensor: _Tensor | None) -> Place:
            if tensor is None:
                return ABSENT
            (kind, position), block, number = tensor.origin, 0, tensor.number
            slot = position
            if kind == "weight":  # it starts where a call's result does
                slot, number = self._tensors + position, self._calls[0].result.number
            elif kind == "result":
                slot, block = first_kept + kept.get(position, len(kept)), block_of.get(position, 0)
            return Place(slot, offsets.setdefault((block, number), len(offsets)))

        links = [
            Link(kind, [*map(place, [*operands, *[None] * (RESULT.slot - len(operands)), result])])
            for kind, operands, result in self._calls
        ]
        # A view is a tensor of its own, even with its base's layout: it may be reshaped in place.
        results = {call.result for call in self._calls}
        wiring = Wiring(
            links,
            front.link_run(links),
            self._weights,
            [self._calls[position].result.number for position in kept],
            [(kept[it.origin.position], None if it in results else it.number) for it in outputs],
            blocks,
            list(offsets),
        )
        return Template(self._route, self._values, self._given, [*self._rules.values()], wiring)

    def _blocks(self, kept: dict[int, int]) -> tuple[dict[int, int], list[list[int]]]:
        """The block of each result in the arena, and the layouts that each block holds."""
        last_read = {}
        for reader, call in enumerate(self._calls):
            for tensor in (call.result, *filter(None, call.operands)):
                if tensor.origin.kind == "result" and tensor.origin.position not in kept:
                    last_read[tensor.origin.position] = reader
        numbers = [self._calls[writer].result.number for writer in last_read]
        lifetimes = [
            arena.Lifetime(self._values[number].meta.span, *calls)
            for number, calls in zip(numbers, last_read.items(), strict=True)
        ]
        chosen = arena.assign_blocks(lifetimes)
        blocks: list[set[int]] = [set() for _ in set(chosen)]
        for block, number in zip(chosen, numbers, strict=True):
            blocks[block].add(number)
        return dict(zip(last_read, chosen, strict=True)), [*map(list, blocks)]

    def _number(self, value: Any) -> int:
        number = self._numbers.setdefault((type(value), value), len(self._values))
        if number == len(self._values):
            self._values.append(value)
        return number

    def _marked(self, term: Term) -> Any:
        value = self._values[term.number]
        return value._replace(term=term) if type(value) is StandIn else value


def _key_of(formula: Formula) -> object:
    """By their spelling, since slices have no hash and 1 equals 1.0."""
    arguments = formula.positional, [*formula.named.items()]
    return formula.function, repr(substituted(arguments, lambda term: {term.number}))
