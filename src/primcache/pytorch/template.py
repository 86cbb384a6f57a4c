"""Makes a run for new sizes, from the few distinct formulas among all its views and calls.

A model repeats one block, so most of its tensors have the layout of an earlier one. Values that
were equal when the template was recorded share a number, and are worked out once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from primcache.core.binding import Binding, Signature
from primcache.core.cache import plans
from primcache.core.errors import Unsupported, require
from primcache.core.front import front
from primcache.core.layout import Meta
from primcache.core.operator import Operand, Operator, Packed
from primcache.pytorch.compat import flags
from primcache.pytorch.dispatch import make_known
from primcache.pytorch.run import Bound, Run, Wiring
from primcache.pytorch.stand_in import StandIn
from primcache.pytorch.tensors import meta_of

Call = tuple[Operator, tuple[Any, ...], tuple[Any, ...]]
"""An operator, its operands and its attributes."""

_UNSET: Any = object()


class Route(NamedTuple):
    threads: int
    keeps_to_onednn: bool


class Term:
    """A value that may differ from run to run."""

    __slots__ = ("number",)

    def __init__(self, number: int) -> None:
        self.number = number


def substituted(arguments: Any, value_of: Callable[[Any], Any]) -> Any:
    """Nested arguments with a value in the place of each term. Lists become tuples."""
    if isinstance(arguments, Term):
        return value_of(arguments)
    if type(arguments) is tuple or isinstance(arguments, list):
        return tuple([substituted(each, value_of) for each in arguments])
    if type(arguments) is slice:
        return slice(*substituted([arguments.start, arguments.stop, arguments.step], value_of))
    return arguments


class Formula(NamedTuple):
    """A view, which `function` takes of a tensor, or a call, which it gives from stand-ins."""

    function: Callable[..., Any]
    positional: Sequence[Any]
    named: Mapping[str, Any]

    def apply(self, value_of: Callable[[Any], Any], is_view: bool) -> Any:
        first, *rest = substituted(self.positional, value_of)
        named = {name: substituted(each, value_of) for name, each in self.named.items()}
        if is_view and type(first) is StandIn:
            return first.viewed(lambda tensor: self.function(tensor, *rest, **named))
        return self.function(first, *rest, **named)

    def reads(self) -> frozenset[int]:
        """The numbers of the values that it depends on."""
        terms: list[Term] = []
        substituted([self.positional, [*self.named.values()]], terms.append)
        return frozenset(term.number for term in terms)


class Rule(NamedTuple):
    formula: Formula
    reads: frozenset[int]
    number: int
    """Of the value that it gives."""
    recorded: Bound | None = None
    """None for a view."""


class Template(NamedTuple):
    """Immutable. A `RunBuilder` records it."""

    route: Route
    values: Sequence[Any]
    """As they were recorded. From one token of a decoder to the next, few change."""
    given: Sequence[int]
    """The number of each tensor's or number's value."""
    rules: Sequence[Rule]
    wiring: Wiring

    def run_for(self, given: Sequence[Any]) -> Run | None:
        """None if values that it takes for one differ now. Raises `Unsupported`, as `bind` does."""
        values, looks = [_UNSET] * len(self.values), {}
        for number, each in zip(self.given, given, strict=True):
            is_tensor = isinstance(each, Tensor)
            look = (each.shape, each.stride(), each.dtype) if is_tensor else (type(each), each)
            if number not in looks:
                looks[number] = look
                values[number] = StandIn(meta_of(each)) if is_tensor else each
            elif look != looks[number]:
                return None

        def value_of(term: Term) -> Any:
            return values[term.number]

        changed = {number for number in looks if not _is_same(values[number], self.values[number])}
        bound = []
        for formula, reads, number, recorded in self.rules:
            value, now = self.values[number], recorded
            if not changed.isdisjoint(reads):
                value = formula.apply(value_of, is_view=recorded is None)
                if recorded:
                    now = _bind_again(recorded, value, self.route)
                    if _kinds(now) != _kinds(recorded):  # which the wiring goes by
                        return None
                    value = StandIn(now.result)
                if value != self.values[number]:
                    changed.add(number)
            if now:
                bound.append(now)
            if values[number] is _UNSET:
                values[number] = value
            elif values[number] != value:
                return None
        return Run(self.wiring, bound, values)


def _is_same(first: object, second: object) -> bool:
    return type(first) is type(second) and first == second


def bind(call: Call, route: Route) -> Bound:
    """Raises `Unsupported` if torch would have a part in the call."""
    op, operands, attributes = call
    signature = Signature(op, tuple(map(_described, operands)), attributes, *route)
    key = signature, flags()
    found: Bound | None = plans.derived.get(key)
    if found is None:
        found = plans.derived[key] = _bound(Binding(signature))
    return found


def _bound(binding: Binding) -> Bound:
    if binding.refusal:
        raise Unsupported(*binding.refusal)
    _, stages, computed, format, *_ = binding.solution
    unpacks = Packed in map(type, binding.signature.operands) and not format
    require(not (any(stages) or computed or unpacks), "torch has a part in the call")
    return Bound(binding, make_known(binding), binding.problem.result)


def _bind_again(recorded: Bound, call: Call, route: Route) -> Bound:
    op, before, attributes, *_ = recorded.binding.signature
    now = tuple(map(_described, call[1]))
    if call[0] is op and repr(call[2]) == repr(attributes):
        if now == before:
            return recorded
        if recorded.binding.solution.is_sizeless and _sizeless(now) == _sizeless(before):
            make_binding = partial(recorded.binding.resized, now)
            if found := front.resize(recorded.known, _metas(before), _metas(now), make_binding):
                binding, known, (shape, strides, _) = found
                return Bound(binding, known, Meta(shape, strides, recorded.result.dtype))
    return bind(call, route)


def _sizeless(operands: Sequence[Operand]) -> list[object]:
    return [each.dtype if type(each) is Meta else each for each in operands]


def _metas(operands: Sequence[Operand]) -> list[Meta | None]:
    return [each if type(each) is Meta else None for each in operands]


def _kinds(bound: Bound) -> list[type]:
    return [*map(type, bound.binding.signature.operands)]


def _described(operand: Any) -> Operand:
    if type(operand) is StandIn:
        return operand.meta
    require(operand is None or type(operand) is Packed, "an operand is no stand-in")
    return operand  # type: ignore[no-any-return]
