"""Has torch compute a call, under the same rules for destinations as a plan."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from primcache.core import settings
from primcache.core.binding import Signature
from primcache.core.cache import plans
from primcache.core.errors import FallbackError, InplaceError
from primcache.core.operator import Operand, Operator
from primcache.observe import extras, listeners
from primcache.observe.calls import call_site
from primcache.pytorch import compat, destination
from primcache.pytorch.packing import operand_of, values_of


def needs_gradient(values: Sequence[object]) -> bool:
    if not torch.is_grad_enabled():
        return False
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def refuse_out_with_gradient(op: Operator, operands: Sequence[object], out: Tensor) -> None:
    if needs_gradient((*operands, out)):
        raise InplaceError(
            f"{op.name}: out= doesn't support automatic differentiation: expected no argument "
            "that requires grad, got one"
        )


def spared(operands: Sequence[Any], inplace: bool) -> list[Any]:
    """The operands as torch takes them, cloned where autograd may save what is then overwritten."""
    values = [values_of(operand) for operand in operands]
    if inplace and needs_gradient(values):
        return [value.clone() if isinstance(value, Tensor) else value for value in values]
    return values


def fall_back(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    out: Tensor | None,
    inplace: bool,
    refusal: tuple[str, str],
    signature: Signature | None = None,
) -> Tensor:
    """Computes apart from the destination, so that it takes any overlap and any kind of tensor.

    torch's own ``out=`` is never used: some of its kernels leave a strided one unwritten.
    A caller that has the call's `signature` spares listeners the reading of it.
    """
    start = time.perf_counter()
    # Even under strict: torch's complaint about an invalid call says more than ours would.
    result: Tensor = op.reference(*spared(operands, inplace), *attributes)
    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"{op.name}: expected a tensor as destination, got {type(out)}")
        with compat.unseen_by_jit() if compat.is_jit_tracing() else nullcontext():
            destination.check(op, out, result, inplace)
            has_shape = out.is_nested or out.shape == result.shape
        if not inplace:
            refuse_out_with_gradient(op, operands, out)
    if settings.current().strict:
        reason = f"{refusal[0]} ({refusal[1]})" if refusal[1] else refusal[0]
        raise FallbackError(f"{op.name}: expected to run a kernel, got a fallback: {reason}")
    if out is not None:
        result = out.copy_(result) if has_shape else destination.deliver(out, result)
    plans.count_fallback(refusal[0])
    if listeners.active:
        milliseconds = (time.perf_counter() - start) * 1e3
        if signature is None:
            # A tracer would record even the reading of a shape.
            seen = tuple(None if refusal[0] == "tracing" else _readable(each) for each in operands)
            signature = Signature(op, seen, attributes, torch.get_num_threads())
        call = signature.describe
        site, none = call_site(), extras.NONE
        listeners.publish((call, "fallback", *refusal, site, 0.0, milliseconds, 0, none, none))
    return result


def _readable(value: object) -> Operand:
    if isinstance(value, Tensor) and (
        value.is_nested
        or value.layout != torch.strided
        or not all(type(size) is int for size in value.shape)
    ):
        return None
    return operand_of(value)
