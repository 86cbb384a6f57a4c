"""Records calls for autograd, from the backward formulas in the operator table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.core.errors import InplaceError
from primcache.core.operator import Operator, Saved
from primcache.pytorch import compat, destination
from primcache.pytorch.fallback import refuse_out_with_gradient
from primcache.pytorch.packing import PackedWeight, values_of


def read_by_gradients(op: Operator, operands: Sequence[Any]) -> set[int]:
    assert op.gradient is not None
    return {
        index
        for operand, reads in zip(operands, op.gradient.reads, strict=False)
        if isinstance(operand, Tensor) and operand.requires_grad
        for index in reads
    }


def save(
    context: Any,
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    result: Tensor,
    read: set[int],
) -> None:
    """Saves only what the wanted gradients read, so that the same writes as in eager are caught."""
    tensors = [
        values_of(operand) if index in read and isinstance(operand, Tensor | PackedWeight) else None
        for index, operand in enumerate(operands)
    ]
    assert op.gradient is not None
    context.save_for_backward(*tensors, result if op.gradient.reads_result else None)
    context.numbers = [None if hasattr(operand, "shape") else operand for operand in operands]
    context.shapes = [getattr(operand, "shape", None) for operand in operands]
    context.op, context.attributes = op, attributes


def gradients(
    context: Any, gradient: Tensor, wanted: Sequence[bool], traced: bool = False
) -> list[Tensor | None]:
    """The gradient of each operand, from what `save` stored."""
    *tensors, result = context.saved_tensors
    operands = [
        number if tensor is None else tensor
        for tensor, number in zip(tensors, context.numbers, strict=True)
    ]
    saved = Saved(operands, context.shapes, context.attributes, result, wanted, traced)
    found = context.op.gradient.formula(gradient, saved)
    return [value if wants else None for value, wants in zip(found, wanted, strict=True)]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        overwritten: Tensor | None,
        call: tuple[Operator, tuple[Any, ...], Callable[[], Tensor], set[int]],
        *operands: Any,
    ) -> Tensor:
        op, attributes, compute, read = call
        result = compute()
        context.overwrites_view = (
            overwritten is not None and compat.base_of(overwritten) is not None
        )
        if overwritten is not None:
            context.mark_dirty(overwritten)
        save(context, op, operands, attributes, result, read)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        found = gradients(context, gradient, context.needs_input_grad[2:])
        # The old contents count only as an operand. For a view, autograd would take None to mean
        # that the rest of the base has no gradient either.
        return (torch.zeros_like(gradient) if context.overwrites_view else None, None, *found)


def record(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    out: Tensor | None,
    inplace: bool,
    compute: Callable[[], Tensor],
) -> Tensor:
    """Runs `compute`, which performs the call, as one node of the graph."""
    read = read_by_gradients(op, operands)
    if out is not None:
        destination.check_writable(op, out)
        if not inplace:
            refuse_out_with_gradient(op, operands, out)
        _check_view(op, out)
        _check_savable(op, [operands[index] for index in read])
        operands = [
            operand.clone() if index in read and _may_share(operand, out) else operand
            for index, operand in enumerate(operands)
        ]
    apply: Callable[..., Tensor] = _Recorded.apply
    return apply(out, (op, attributes, compute, read), *operands)


def _check_view(op: Operator, out: Tensor) -> None:
    """Refuses the views whose history can't be rewritten. torch would, but after the write."""
    if compat.base_of(out) is not None and (origin := compat.why_view_is_frozen(out)):
        raise InplaceError(
            f"{op.name}: expected a destination that autograd may overwrite, got a view "
            f"that it can't follow ({origin}): clone it first"
        )


def _check_savable(op: Operator, operands: Sequence[Any]) -> None:
    """Refuses what autograd can't save. torch would, but after the write."""
    if any(isinstance(operand, Tensor) and operand.is_inference() for operand in operands):
        raise RuntimeError(
            f"{op.name}: expected operands that can be saved for backward, got an inference "
            "tensor: clone it first"
        )


def _may_share(operand: object, out: Tensor) -> bool:
    if not isinstance(operand, Tensor):
        return False
    mine, theirs = operand.untyped_storage(), out.untyped_storage()
    return (
        mine.data_ptr() < theirs.data_ptr() + theirs.nbytes()
        and theirs.data_ptr() < mine.data_ptr() + mine.nbytes()
    )
