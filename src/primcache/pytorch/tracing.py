"""What a call becomes while ``torch.compile`` or ``torch.export`` traces it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from primcache.core.operator import Operator
from primcache.pytorch import compat, destination
from primcache.pytorch.arrays import plain
from primcache.pytorch.fallback import refuse_out_with_gradient, spared
from primcache.pytorch.packing import PackedWeight


def trace(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    out: Tensor | None,
    inplace: bool,
) -> Tensor:
    """The operator's registered functional form, then a copy into any destination."""
    # The operator's kernel knows a snapshot for its packed weight, and so keeps the precision.
    snapshots = [each._read() if isinstance(each, PackedWeight) else each for each in operands]
    values = spared(snapshots, inplace)
    with autocast_for(op, out):
        result: Tensor = _registered_form(op, values, plain(attributes))
    if out is None:
        return result
    destination.check_form(op, out, result.shape, result.dtype, inplace)
    if not inplace:
        refuse_out_with_gradient(op, operands, out)
    return destination.deliver(out, result)


def autocast_for(op: Operator, out: Tensor | None) -> AbstractContextManager[object]:
    """Autocast leaves a product with ``out=`` alone, also where an exported program meets it."""
    if out is not None and op.family == "dense" and torch.compiler.is_exporting():
        return torch.autocast("cpu", enabled=False)
    return nullcontext()


def _registered_form(op: Operator, values: Sequence[Any], attributes: tuple[Any, ...]) -> Any:
    """The result of the first overload that takes these operands, or else torch's own."""
    # The registered operators have no rule for forward mode, and would drop the tangent.
    if op.gradient is not None and not compat.is_in_forward_ad():
        for name, kinds in op.overloads.items():
            if all(_fits(kind, value) for kind, value in zip(kinds, values, strict=True)):
                given = [value for kind, value in zip(kinds, values, strict=True) if kind]
                return getattr(getattr(torch.ops.primcache, op.name), name)(*given, *attributes)
    return op.reference(*values, *attributes)


def _fits(kind: str, value: object) -> bool:
    """An empty `kind` is an operand that the overload lacks."""
    if value is None:
        return kind == "" or kind.endswith("?")
    if not isinstance(value, Tensor):
        is_real = isinstance(value, int | float | torch.SymInt | torch.SymFloat)
        return is_real and kind.startswith("Scalar")
    is_plain = value.layout == torch.strided and not value.is_nested and not value.dtype.is_complex
    return is_plain and value.device.type == "cpu" and kind.startswith("Tensor")
