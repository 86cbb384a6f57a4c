"""Says why a key is new, in the caller's own shapes: what differs from the nearest known call."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

from primcache.observe.calls import Call, Operand

# When several things differ, the first of these names the miss: a new shape also brings new
# strides, and new weights often new attributes, but not the other way round.
_PRECEDENCE = ("threads", "dtype", "attribute", "shape", "layout")
_ROUTE_CHANGE = "route in effect"

SameProblem = Callable[[Mapping[str, Any]], bool]
"""Whether a call would be the same problem if it had these attributes."""


def explain(call: Call, known: Iterable[Call], is_same_with: SameProblem) -> tuple[str, str]:
    """The reason and its detail. `known` has earlier calls of the operator, latest first."""
    candidates = {
        other: differences
        for other in known
        if other.key != call.key and (differences := list(_differences(other, call)))
    }
    if not candidates:
        return "cold", f"first call of {call.op}"
    nearest = min(candidates, key=lambda other: _distance(candidates[other]))
    reworded = _reworded(nearest.attributes, call.attributes, is_same_with)
    causes = list(_differences(nearest, call, reworded)) or candidates[nearest]
    causes.sort(key=lambda difference: _PRECEDENCE.index(difference[0]))
    return causes[0][0], "; ".join(detail for _, detail in causes)


def _reworded(
    before: Mapping[str, Any], after: Mapping[str, Any], is_same_with: SameProblem
) -> set[str]:
    """The attributes whose old values give the new call the same problem, as dim 1 and -1 can."""
    changed = [name for name in after if before[name] != after[name]]
    reworded: set[str] = set()
    singly = [[name] for name in changed]
    # All at once first: padding="same" is a change of two attributes, of which neither fits alone.
    for names in [changed, *singly] if len(changed) > 1 else singly:
        mixed = {**after, **{name: before[name] for name in (*reworded, *names)}}
        if not reworded.issuperset(names) and is_same_with(mixed):
            reworded.update(names)
    return reworded


def _distance(differences: list[tuple[str, str]]) -> tuple[int, int]:
    if differences[0][1].startswith(_ROUTE_CHANGE):  # it comes last, so nothing else differs
        return 0, 0
    return len({reason for reason, _ in differences}), len(differences)


def _differences(old: Call, new: Call, reworded: Container[str] = ()) -> Iterator[tuple[str, str]]:
    if old.threads != new.threads:
        yield "threads", f"threads: {old.threads} -> {new.threads}"
    for name, after in new.attributes.items():
        if (before := old.attributes[name]) != after and name not in reworded:
            yield "dtype" if name == "dtype" else "attribute", f"{name}: {before} -> {after}"
    for name, now in new.operands.items():
        if (was := old.operands[name]) != now:
            yield from _operand_differences(name, was, now)
    if old.route != new.route and old.impl != new.impl and old.operands == new.operands:
        yield "attribute", f"{_ROUTE_CHANGE}: {old.route} -> {new.route}"


def _operand_differences(name: str, old: Operand, new: Operand) -> Iterator[tuple[str, str]]:
    other_form = f"{name}: {old.form} -> {new.form}"
    if not (old.dtype and new.dtype):
        yield "attribute" if "none" in (old.form, new.form) else "shape", other_form
        return
    if old.dtype != new.dtype:
        yield "dtype", f"{name} dtype: {old.dtype} -> {new.dtype}"
    if len(old.shape) != len(new.shape):
        yield "shape", f"{name} shape: {old.shape} -> {new.shape}"
        return
    for dim, (was, now) in enumerate(zip(old.shape, new.shape, strict=True)):
        if was != now:
            yield "shape", f"{name} dim {dim}: {was} -> {now}"
    if old.order != new.order or (old.shape == new.shape and old.strides != new.strides):
        yield "layout", f"{name} strides: {old.strides} -> {new.strides}"
    if old.form != new.form:
        yield "layout", other_form
    elif old._replace(of_model=not old.of_model) == new:
        owners = "a model's -> pack's" if old.of_model else "pack's -> a model's"
        yield "layout", f"{name}: {owners}"
