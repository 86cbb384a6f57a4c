"""Registers each operator's functional form as ``torch.ops.primcache.NAME``, for tracers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.core.operator import Operator
from primcache.ops import fusion, pooling
from primcache.ops.table import PUBLIC
from primcache.pytorch import autograd
from primcache.pytorch.dispatch import call
from primcache.pytorch.packing import packed_form_of

_library = torch.library.Library("primcache", "DEF")


def _register(op: Operator, overload: str, kinds: Sequence[str]) -> None:
    """An operand with an empty kind is not among this overload's arguments."""
    slots = [slot for slot, kind in enumerate(kinds) if kind]
    types = {op.operands[slot].rstrip("?"): kinds[slot] for slot in slots} | dict(op.attributes)
    parameters = ", ".join(f"{kind} {name}" for name, kind in types.items())
    name = op.name if overload == "default" else f"{op.name}.{overload}"
    takes_packed = op.family == "dense" and "weight" in op.operands

    def by_slot(values: Sequence[Any]) -> list[Any]:
        given = dict(zip(slots, values, strict=False))
        return [given.get(slot) for slot in range(len(kinds))]

    def attributes_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
        rest = values[len(slots) :]
        return tuple(tuple(value) if isinstance(value, list) else value for value in rest)

    def kernel(*values: Any) -> Tensor:
        operands = by_slot(values)
        if takes_packed:
            operands[1] = packed_form_of(operands[1])
        return call(op, tuple(operands), attributes_of(values))

    def under_autocast(*values: Any) -> Any:
        registered = getattr(getattr(torch.ops.primcache, op.name), overload)
        operands, attributes = list(values[: len(slots)]), values[len(slots) :]
        # As in eager, where the sum with a residual is an operator of its own and is not cast.
        residual = [operands.pop()] if "residual?" in op.operands else []
        cast = fusion.autocast(operands)
        with torch.autocast("cpu", enabled=False):
            if not residual or residual[0] is None or residual[0].dtype == cast[0].dtype:
                return registered(*cast, *residual, *attributes)
            product = registered(*cast, None, *attributes[:-1], None)
            return fusion.finish(product, residual[0], attributes[-1])

    def fake(*values: Any) -> Any:
        return op.reference(*by_slot(values), *values[len(slots) :])

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        operands, attributes = by_slot(inputs), attributes_of(inputs)
        read = autograd.read_by_gradients(op, operands)
        if "activation" in op.attributes and attributes[-1] is not None:
            read = set(slots)
        autograd.save(ctx, op, operands, attributes, output, read)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = autograd.gradients(ctx, gradient, by_slot(ctx.needs_input_grad), traced=True)
        return (*(found[slot] for slot in slots), *[None] * len(op.attributes))

    _library.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CPU")
    qualified = f"primcache::{name}"
    if op.family in ("dense", "prelu"):
        _library.impl(name, under_autocast, "AutocastCPU")
    elif op in pooling.OF_VOLUMES:
        torch.library.register_autocast(qualified, "cpu", torch.float32, lib=_library)
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_library)


for _op in PUBLIC.values():
    for _overload, _kinds in _op.overloads.items():
        _register(_op, _overload, _kinds)
