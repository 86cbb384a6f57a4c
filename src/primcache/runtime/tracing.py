"""What a call becomes while ``torch.compile`` or ``torch.export`` traces it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.runtime import destination
from primcache.runtime.fallback import refuse_out_with_gradient, spared
from primcache.runtime.operator import Operator


def trace(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    out: Tensor | None,
    inplace: bool,
) -> Tensor:
    """The operator's registered functional form, then a copy into any destination."""
    values = spared(operands, inplace)
    function = op.reference
    if isinstance(values[0], Tensor) and all(map(_is_registered_for, values)):
        overloads = getattr(torch.ops.primcache, op.name)
        takes_number = isinstance(values[-1], int | float | torch.SymInt | torch.SymFloat)
        function = overloads.Scalar if takes_number else overloads.default
    result: Tensor = function(*values, *attributes)
    if out is None:
        return result
    destination.check_form(op, out, result.shape, result.dtype, inplace)
    if not inplace:
        refuse_out_with_gradient(op, operands, out)
    return destination.deliver(out, result)


def _is_registered_for(value: object) -> bool:
    if isinstance(value, Tensor):
        is_plain = value.layout == torch.strided and not value.is_nested
        return is_plain and value.device.type == "cpu" and not value.dtype.is_complex
    return not isinstance(value, complex)
