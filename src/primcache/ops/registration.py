"""Registers each operator's functional form as ``torch.ops.primcache.NAME``, for tracers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from primcache.ops.table import OPERATORS
from primcache.runtime import autograd
from primcache.runtime.dispatch import call
from primcache.runtime.operator import Operator
from primcache.runtime.packing import packed_form_of

_library = torch.library.Library("primcache", "DEF")


def _register(op: Operator, overload: str, operand_types: list[str]) -> None:
    count = len(op.operands)
    names = [name.rstrip("?") for name in op.operands] + list(op.attributes)
    types = [*operand_types, *op.attributes.values()]
    parameters = ", ".join(f"{kind} {name}" for kind, name in zip(types, names, strict=True))
    name = f"{op.name}.{overload}" if overload else op.name
    takes_packed = op.family == "dense" and "weight" in op.operands

    def attributes_of(values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(tuple(value) if isinstance(value, list) else value for value in values[count:])

    def kernel(*values: Any) -> Tensor:
        operands = list(values[:count])
        if takes_packed:
            operands[1] = packed_form_of(operands[1])
        return call(op, operands, attributes_of(values))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        operands, attributes = inputs[:count], attributes_of(inputs)
        read = autograd.read_by_gradients(op, operands)
        if "activation" in op.attributes and attributes[-1] is not None:
            read = set(range(count))
        autograd.save(ctx, op, operands, attributes, output, read)

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = autograd.gradients(ctx, gradient, ctx.needs_input_grad[:count], traced=True)
        return (*found, *[None] * len(op.attributes))

    _library.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, kernel, "CPU")
    qualified = f"primcache::{name}"
    torch.library.register_fake(qualified, op.reference, lib=_library)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context, lib=_library)


for _op in OPERATORS.values():
    _register(_op, "", ["Tensor?" if name.endswith("?") else "Tensor" for name in _op.operands])
    if _op.name in ("add", "sub", "mul", "div"):
        _register(_op, "Scalar", ["Tensor", "Scalar"])
