"""A model's layers as functions of its live parameters. Both entry points call these."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active

from primcache.models import registry
from primcache.models.registry import Derivation
from primcache.ops import convolution as convolutions
from primcache.ops import fusion
from primcache.ops.products import LINEAR
from primcache.runtime.fallback import needs_gradient

_CONVOLUTIONS = {3: convolutions.conv1d, 4: convolutions.conv2d, 5: convolutions.conv3d}


def _norm_factor(weight: Tensor | None, variance: Tensor, eps: float) -> Tensor:
    factor = (variance.double() + eps).rsqrt()
    return factor if weight is None else factor * weight


def _folded_weight(weight: Tensor, _: Any, scale: Tensor | None, __: Any, *rest: Any) -> Tensor:
    _, variance, eps = rest
    factor = _norm_factor(scale, variance, eps).float()
    return (weight * factor.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)


def _folded_bias(
    weight: Tensor, bias: Tensor | None, scale: Tensor | None, shift: Tensor | None, *rest: Any
) -> Tensor:
    mean, variance, eps = rest
    centred = -mean.double() if bias is None else bias.double() - mean
    folded: Tensor = centred * _norm_factor(scale, variance, eps)
    folded = folded if shift is None else folded + shift
    return folded.to(weight.dtype)


def _joined_bias(*tensors: Tensor | None) -> Tensor | None:
    biases = [bias for bias in tensors[len(tensors) // 2 :] if bias is not None]
    return torch.cat(biases) if biases else None


_AS_STORED = Derivation(lambda weight: weight)
_TRANSPOSED = Derivation(lambda weight: weight.T)
_FOLDED = Derivation(_folded_weight, _folded_bias)
_JOINED = Derivation(lambda *tensors: torch.cat(tensors[: len(tensors) // 2]), _joined_bias)


def _reads_afresh(*tensors: object) -> bool:
    """Autograd must see the parameters themselves, to reach them and to catch writes to them."""
    return (is_grad_enabled() and needs_gradient(tensors)) or _are_functorch_transforms_active()


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool = False,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`primcache.linear`; `transposed` says that the weight is stored inputs by outputs."""
    entry = None
    if not _reads_afresh(input, weight, bias, residual):
        entry = registry.current(_TRANSPOSED if transposed else _AS_STORED, (weight,))
    matrix = entry.weight if entry else weight.T if transposed else weight
    return fusion.call_fused(LINEAR, (input, matrix, bias), (), activation, residual)


def joined_linear(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """Several linear layers of one input as one product. The results may have gaps between rows."""
    entry = None
    if not _reads_afresh(input, *weights, *biases):
        entry = registry.current(_JOINED, (*weights, *biases))
    if entry is None:
        return [linear(input, *layer) for layer in zip(weights, biases, strict=True)]
    joined = fusion.call_fused(LINEAR, (input, entry.weight, entry.bias), (), None, None)
    return joined.split_with_sizes([weight.shape[0] for weight in weights], -1)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    geometry: Sequence[Any],
    norm: Sequence[Any] | None = None,
    residual: Tensor | None = None,
    activation: str | None = None,
    channels_last: bool = False,
) -> Tensor:
    """``activation(norm(conv(input)) + residual)``.

    `geometry` is stride, padding, dilation and groups. `norm` is an inference batch norm's mean,
    variance, weight, bias and eps.
    """
    function = _CONVOLUTIONS[weight.dim()]
    if channels_last:
        input = input.contiguous(memory_format=torch.channels_last)
    packs = not _reads_afresh(input, weight, bias, residual, *norm or ())
    if norm is not None:
        mean, variance, scale, shift, eps = norm
        parameters = (weight, bias, scale, shift)
        entry = packs and registry.current(_FOLDED, parameters, (mean, variance), (eps,))
        if entry:
            return function(
                input, entry.weight, entry.bias, *geometry, activation=activation, residual=residual
            )
        product = convolution(input, weight, bias, geometry)
        normed = F.batch_norm(product, mean, variance, scale, shift, False, 0.0, eps)
        return fusion.finish(normed, residual, activation)
    entry = packs and registry.current(_AS_STORED, (weight,))
    filters = entry.weight if entry else weight
    return function(input, filters, bias, *geometry, activation=activation, residual=residual)
