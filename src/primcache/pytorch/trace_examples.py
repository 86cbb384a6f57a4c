"""The examples of a trace that torch is slow to work out, or for which it would fix a size."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def example_of(function: object, args: Any, kwargs: Any) -> Any:
    """None for a call that is left to torch."""
    if torch.is_grad_enabled():
        return None
    if function is F.max_pool1d or function is torch.max_pool1d:
        return _pooled(*args, **kwargs)
    keeps_its_form = not kwargs and (
        (function is F.hardtanh and _only_clamps(*args))
        or (function is F.batch_norm and _only_scales(*args))
    )
    return _alike(args[0]) if keeps_its_form else None


def _pooled(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """torch's ``max_pool1d`` fixes the length, so that each new one would take a trace."""
    if return_indices or input.device.type != "cpu" or input.dim() not in (2, 3):
        return None
    given = kernel_size, stride or kernel_size, padding, dilation
    window, hop, border, gap = [
        (first, *it) if isinstance(it, list | tuple) else (first, it)
        for first, it in zip((1, 1, 0, 1), given, strict=True)
    ]
    pooled = torch.max_pool2d(input.unsqueeze(-2), window, hop, border, gap, ceil_mode)
    return pooled.new_empty((*input.shape[:-1], pooled.shape[-1]))


def _alike(input: Any) -> Any:
    """Taking clamps and batch norms apart would be a third of a convolutional network's trace.

    Both give a contiguous tensor for a contiguous one. Images with one channel or one position can
    also be channels-last, which a clamp passes on.
    """
    if input.dtype != torch.float32 or not input.is_contiguous():
        return None
    result = input.new_empty(input.shape)
    is_alike = statically_known_true(sym_eq(result.stride()[1:], input.stride()[1:]))
    return result if is_alike else None


def _only_clamps(_: Any, low: Any = -1, high: Any = 1, inplace: Any = False) -> bool:
    return inplace is False and type(low) is type(high) is float and low <= high


def _only_scales(input: Any, mean: Any, variance: Any, *rest: Any) -> bool:
    if len(rest) != 5 or input.dim() < 3:
        return False
    weight, bias, is_training, _, eps = rest
    fit = (
        each is not None and (each.dtype, *each.shape) == (input.dtype, input.shape[1])
        for each in (mean, variance, weight, bias)
    )
    return is_training is False and type(eps) is float and eps > 0 and all(fit)
