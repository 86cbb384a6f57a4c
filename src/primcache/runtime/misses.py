"""Says why a key is new, in the caller's own shapes: what differs from the nearest known call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

from primcache.runtime import settings
from primcache.runtime.errors import Unsupported
from primcache.runtime.operator import Operand, Packed, dtype_name
from primcache.runtime.recipe import Recipe, tensor_meta

# When several things differ, the first of these names the miss: a new shape also brings new
# strides, and new weights often new attributes, but not the other way round.
_PRECEDENCE = ("threads", "dtype", "attribute", "shape", "layout")

_ROUTE_CHANGES = {
    True: ("attribute", "route in effect: onednn -> fastest"),
    False: ("attribute", "route in effect: fastest -> onednn"),
}


def explain(recipe: Recipe, known: Iterable[Recipe]) -> tuple[str, str]:
    """The reason and its detail. `known` has earlier calls of the operator, latest first."""
    candidates = {
        other: differences
        for other in known
        if other.key != recipe.key and (differences := list(_differences(other, recipe)))
    }
    if not candidates:
        return "cold", f"first call of {recipe.op.name}"
    nearest = min(candidates, key=lambda other: _distance(candidates[other]))
    causes = list(_differences(nearest, recipe, _reworded(nearest, recipe))) or candidates[nearest]
    causes.sort(key=lambda difference: _PRECEDENCE.index(difference[0]))
    return causes[0][0], "; ".join(detail for _, detail in causes)


def _reworded(old: Recipe, new: Recipe) -> set[str]:
    """The attributes whose old values give the new call the same problem, as dim 1 and -1 can."""
    before, after = (dict(zip(new.op.attributes, r.attributes, strict=True)) for r in (old, new))
    changed = [name for name in after if before[name] != after[name]]
    reworded: set[str] = set()
    singly = [[name] for name in changed]
    # All at once first: padding="same" is a change of two attributes, of which neither fits alone.
    for names in [changed, *singly] if len(changed) > 1 else singly:
        if reworded.issuperset(names):
            continue
        mixed = after | {name: before[name] for name in (*reworded, *names)}
        with suppress(Unsupported):
            if new.op.lower(new.threads, *new.operands, *mixed.values()) == new.lowering:
                reworded.update(names)
    return reworded


def _distance(differences: list[tuple[str, str]]) -> tuple[int, int]:
    if differences[0] in _ROUTE_CHANGES.values():  # it comes last, so nothing else differs
        return 0, 0
    return len({reason for reason, _ in differences}), len(differences)


def _differences(
    old: Recipe, new: Recipe, reworded: Container[str] = ()
) -> Iterator[tuple[str, str]]:
    if old.threads != new.threads:
        yield "threads", f"threads: {old.threads} -> {new.threads}"
    for name, before, after in zip(new.op.attributes, old.attributes, new.attributes, strict=True):
        if before != after and name not in reworded:
            yield "dtype" if name == "dtype" else "attribute", f"{name}: {before} -> {after}"
    for name, was, now in zip(new.op.operands, old.operands, new.operands, strict=True):
        if was != now:
            yield from _operand_differences(name.rstrip("?"), was, now)
    # The route picks one of two operators of the same name for a model's linear layers.
    has_other_method = type(old.lowering.work) is not type(new.lowering.work)
    if has_other_method and old.op is not new.op and old.operands == new.operands:
        yield _ROUTE_CHANGES[settings.current().may_leave_onednn]


def _operand_differences(name: str, old: Operand, new: Operand) -> Iterator[tuple[str, str]]:
    before, after = tensor_meta(old), tensor_meta(new)
    if before is None or after is None:
        if before is not after:
            reason = "attribute" if old is None or new is None else "shape"
            yield reason, f"{name}: {_form(old)} -> {_form(new)}"
        return
    if before.dtype != after.dtype:
        yield "dtype", f"{name} dtype: {dtype_name(before.dtype)} -> {dtype_name(after.dtype)}"
    if len(before.shape) != len(after.shape):
        yield "shape", f"{name} shape: {before.shape} -> {after.shape}"
        return
    for dim, (was, now) in enumerate(zip(before.shape, after.shape, strict=True)):
        if was != now:
            yield "shape", f"{name} dim {dim}: {was} -> {now}"
    if before.order != after.order or (
        before.shape == after.shape and before.strides != after.strides
    ):
        yield "layout", f"{name} strides: {before.strides} -> {after.strides}"
    if type(old) is not type(new):
        yield "layout", f"{name}: {_form(old)} -> {_form(new)}"
    elif isinstance(old, Packed) and old._replace(of_model=not old.of_model) == new:
        owners = "a model's -> pack's" if old.of_model else "pack's -> a model's"
        yield "layout", f"{name}: {owners}"


def _form(operand: Operand) -> str:
    if isinstance(operand, Packed):
        return "packed"
    return "none" if operand is None else "tensor" if tensor_meta(operand) else "number"
