"""Weight norm, by torch's parametrization or by its older hook.

torch's fused kernel for it asks for writable pointers, which passes for a write to the parameters.
So wherever they are packed, `normed` computes it instead.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.weight_norm import WeightNorm

from primcache.pytorch import compat


def normed(direction: Tensor, gain: Tensor, dim: int) -> Tensor:
    """It has the strides of torch's, which decide the layout of a convolution's result."""
    if dim in (0, direction.dim() - 1) and direction.dtype != torch.float16:
        # torch's fused kernel gives even dimensions of size 1 the strides of a new tensor.
        direction = direction.flatten().view(direction.shape)
    wide = direction.contiguous().to(torch.promote_types(direction.dtype, torch.float32))
    return (wide * (gain / torch.norm_except_dim(wide, 2, dim))).to(direction.dtype)


class _Hook(WeightNorm):
    """That of a taken module. Stored pickles name this class: it must keep its name and module."""

    def compute_weight(self, module: Any) -> Any:
        if torch.is_grad_enabled() or is_dynamo_compiling():
            return super().compute_weight(module)
        return normed(module.weight_v, module.weight_g, self.dim)


def adapt_hook(module: nn.Module, is_taken: bool) -> None:
    hook = compat.last_pre_hook(module)
    if type(hook) in (WeightNorm, _Hook) and hook.name == "weight":
        hook.__class__ = _Hook if is_taken else WeightNorm


def parts_of(module: Any) -> tuple[Tensor, Tensor, int] | None:
    """The arguments of `normed`, if that alone computes a module's ``weight`` for each call."""
    if "weight" in vars(type(module)):
        steps = getattr(module, "parametrizations", {"weight": ()})["weight"]
        if [*map(type, steps)] == [compat.WeightNormParametrization]:
            return steps.original1, steps.original0, steps[0].dim
    elif "weight" in vars(module) and type(hook := compat.last_pre_hook(module)) is _Hook:
        return module.weight_v, module.weight_g, hook.dim
    return None
