"""Gives torch's value to the elements that special inputs made a kernel get wrong.

Most offenders raise the processor's invalid-operation flag, and the rest take a scan. oneDNN's
kernels are repaired for:

- NaN in the activations that clamp, in exp, maximum and minimum; NaN or +inf in a softmax row;
- values near float32's largest in gelu and hardswish, and subnormal ones in log;
- exp above 16 on a processor without fused multiply-add;
- add and sub where ``abs(alpha * other)`` passes 128, which oneDNN would round twice;
- layer_norm rows whose mean is more than 8 deviations from zero;
- a weight that is not finite, in a padded or transposed convolution;
- NaN or -inf in max pooling, and a value that is not finite in linear interpolation, in prelu or
  among a batch norm's parameters.

Most of our own kernels get special values right as they go. Attention, layer_norm, group_norm and
instance_norm are repaired, because eager's answer there depends on which of its kernels runs. That
takes NaN, an infinity other than a mask's minus infinity, or magnitudes from about 1e14 up.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.core.binding import Binding
from primcache.core.cache import plans
from primcache.observe import extras, listeners
from primcache.pytorch.packing import values_of
from primcache.pytorch.tensors import meta_of

# Comparing takes several temporaries, which must not each be as large as the result.
_SLICE = 2**18


def repair(binding: Binding, operands: Sequence[Any], result: Tensor) -> None:
    """Corrects `result` in place. Elements that agree with torch keep their bits."""
    plans.count_repair()
    start = time.perf_counter()
    meta = meta_of(result)
    dense = result if meta.is_dense_in(meta.order) else result.clone()
    _correct(binding, operands, dense)
    if dense is not result:
        result.copy_(dense)
    if listeners.active:
        extras.leave(binding.describe(), extras.Extra((time.perf_counter() - start) * 1e3))


def _correct(binding: Binding, operands: Sequence[Any], result: Tensor) -> None:
    op, _, attributes, *_ = binding.signature
    values = [values_of(operand) for operand in operands]
    expected = op.reference(*values, *attributes)
    # Stale data in a kernel's unused vector lanes can raise the flag too, and must change no bit.
    if op.family == "dense" and all(map(_is_moderate, (*values, expected, result))):
        return
    if not meta_of(expected).matches(meta_of(result)):
        expected = torch.empty_like(result).copy_(expected)
    rounding = max(torch.finfo(result.dtype).eps, 1e-6)
    for ours, torchs in zip(_slices(result), _slices(expected), strict=True):
        agrees = torch.isclose(ours, torchs, rtol=rounding, atol=4e-6, equal_nan=True)
        torch.where(agrees, ours, torchs, out=ours)


def _is_moderate(value: object) -> bool:
    """Beside a larger number, a factor that a kernel flushed to zero would have counted."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return True
    return bool((value.float().abs() < 2.0**64).all())


def _slices(dense: Tensor) -> Sequence[Tensor]:
    slices: Sequence[Tensor] = dense.detach().as_strided((dense.numel(),), (1,)).split(_SLICE)
    return slices
