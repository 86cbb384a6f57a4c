"""Has torch compute a call, under the same rules for destinations as oneDNN's path."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from primcache.runtime import describe, destination, observers, settings
from primcache.runtime.cache import plans
from primcache.runtime.errors import FallbackError, InplaceError
from primcache.runtime.operator import Operator
from primcache.runtime.packing import values_of

SLOWER = ("slower", "torch is faster for this operator and layout")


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


@contextmanager
def _unseen_by_tracer() -> Iterator[None]:
    """``torch.jit.trace`` records each size that is read, and warns when one is compared."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def fall_back(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    out: Tensor | None,
    inplace: bool,
    refusal: tuple[str, str],
) -> Tensor:
    """Computes apart from the destination, so that it takes any overlap and any kind of tensor."""
    start = time.perf_counter()
    # Even under strict: torch's complaint about an invalid call says more than ours would.
    result = op.reference(*spared(operands, inplace), *attributes)
    if out is not None:
        if not isinstance(out, Tensor):
            raise TypeError(f"{op.name}: expected a tensor as destination, got {type(out)}")
        with _unseen_by_tracer() if torch._C._is_tracing() else nullcontext():
            destination.check(op, out, result, inplace)
            has_shape = out.is_nested or out.shape == result.shape
        if not inplace:
            refuse_out_with_gradient(op, operands, out)
    if settings.current().strict:
        reason = f"{refusal[0]} ({refusal[1]})" if refusal[1] else refusal[0]
        raise FallbackError(f"{op.name}: expected to run in oneDNN, got a fallback: {reason}")
    if out is not None:
        result = out.copy_(result) if has_shape else destination.deliver(out, result)
    note(op, operands, attributes, refusal, start)
    return result


def note(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    refusal: tuple[str, str],
    start: float,
) -> None:
    """Counts a call that torch has computed since `start`."""
    plans.count_fallback(refusal[0])
    if observers.listening:
        seconds = time.perf_counter() - start
        observers.publish(describe.fallback_event(op, operands, attributes, refusal, seconds))
