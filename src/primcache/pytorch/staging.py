"""What torch does around a plan: it copies operands into a kernel's layout, and results out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.core.binding import Binding
from primcache.core.operator import Stage
from primcache.pytorch import destination
from primcache.pytorch.packing import PackedWeight, values_of
from primcache.pytorch.tensors import empty


def prepare(binding: Binding, operands: Sequence[Any]) -> list[Tensor | None]:
    """For each operand, the packed weight or the staged copy that the plan reads in its stead."""
    _, stages, _, format, *_ = binding.solution
    tensors: list[Tensor | None] = [None] * len(operands)
    for index, stage in enumerate(stages):
        operand = operands[index]
        if stage is not None:
            tensors[index] = _staged(values_of(operand), stage)
        elif type(operand) is PackedWeight:
            tensors[index] = operand._buffer(format) if format else values_of(operand)
    return tensors


def _staged(operand: Tensor | float, stage: Stage) -> Tensor:
    if not isinstance(operand, Tensor):
        operand = torch.tensor(operand, dtype=torch.float64, device="cpu")
    elif stage.view:
        operand = operand.as_strided(stage.view.shape, stage.view.strides)
    if stage.as_addend:
        return empty(stage.copy).fill_(-math.inf).masked_fill_(operand, 0)
    copy = empty(stage.copy).copy_(operand)
    return copy if stage.factor == 1 else copy.mul_(stage.factor)


def deliver(binding: Binding, written: Tensor, out: Tensor | None) -> Tensor:
    """The result, from a new tensor that a plan has written."""
    if binding.solution.computed:
        written = empty(binding.problem.result).copy_(written)
    return written if out is None else destination.deliver(out, written)
