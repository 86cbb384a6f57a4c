"""Gradients for operators whose kernels keep nothing for a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.core.operator import Gradient, Saved


def gradients_of(
    function: Callable[..., Tensor],
    operands: Sequence[Any],
    wanted: Sequence[bool],
    gradient: Tensor,
) -> list[Tensor | None]:
    """Has torch compute `function` again and differentiate it. The results are differentiable."""
    builds_graph = torch.is_grad_enabled()

    def apart(operand: Any, wants: bool) -> Any:
        """A tensor of its own, as one may have been passed for several operands."""
        if operand is None:
            return None
        if builds_graph and operand.requires_grad:
            return operand.view_as(operand)
        return operand.detach().requires_grad_(wants)

    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        inputs = list(map(apart, operands, wanted))
        chosen = [each for each, wants in zip(inputs, wanted, strict=True) if wants]
        if not chosen:
            return [None] * len(inputs)
        found = iter(
            torch.autograd.grad(function(*inputs), chosen, gradient, create_graph=builds_graph)
        )
    return [next(found) if wants else None for wants in wanted]


def by_recomputation(
    reference: Callable[..., Tensor], reads: tuple[tuple[int, ...], ...]
) -> Gradient:
    """The gradient of an operator's reference. Zeros stand in for an unread operand."""

    def formula(gradient: Tensor, saved: Saved) -> list[Tensor | None]:
        # A norm's bias has the dtype of its other parameters, which may not be the result's.
        like = next((each for each in saved.operands[::-1] if each is not None), gradient)
        operands = [
            torch.zeros(shape, dtype=like.dtype, device=gradient.device)
            if operand is None and shape is not None
            else operand
            for operand, shape in zip(saved.operands, saved.shapes, strict=True)
        ]
        return gradients_of(
            lambda *given: reference(*given, *saved.attributes), operands, saved.wanted, gradient
        )

    return Gradient(formula, reads)
