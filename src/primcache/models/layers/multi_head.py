"""The functions behind torch's transformer modules, in terms of products, norms and attention.

Each takes `Kernels` and then its namesake's arguments. It gives None for what it leaves to torch,
which includes every invalid call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Attended = tuple[Tensor, Tensor | None]
"""The result, and the attention weights if they were asked for."""


class Kernels(NamedTuple):
    linear: Callable[..., Tensor]
    """Takes ``rows``, ``residual`` and ``activation`` too."""
    layer_norm: Callable[..., Tensor]
    attention: Callable[..., Tensor]


def attend(
    kernels: Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Attended | None:
    """``multi_head_attention_forward``, whose tensors have their positions first."""
    inputs, width = (query, key, value), embed_dim_to_check
    if add_zero_attn or any(it is not None for it in (bias_k, bias_v, static_k, static_v)):
        return None
    if (training and (type(dropout_p) is not float or dropout_p)) or (
        is_causal and attn_mask is None
    ):
        return None
    if not _fit(inputs, width, num_heads, key_padding_mask, attn_mask):
        return None
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    weights = separate if use_separate_proj_weight else (in_proj_weight,) * 3
    if any(it.shape[-1] != weight.shape[-1] for it, weight in zip(inputs, weights, strict=True)):
        return None
    is_batched = query.dim() == 3
    # Equal inputs stay equal, and so share one copy.
    batched = {id(it): it for it in inputs}
    batched = {
        at: (it if is_batched else it.unsqueeze(1)).contiguous() for at, it in batched.items()
    }
    query, key, value = (batched[id(it)] for it in inputs)
    thirds = [(at * width, (at + 1) * width) for at in range(3)]
    projected: Sequence[Tensor]
    if use_separate_proj_weight:
        biases = [None if in_proj_bias is None else in_proj_bias[slice(*it)] for it in thirds]
        projected = [*map(kernels.linear, (query, key, value), weights, biases)]
    elif query is key is value:
        projected = kernels.linear(query, in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        parts = zip((query, key, value), thirds, strict=True)
        projected = [kernels.linear(it, in_proj_weight, in_proj_bias, rows=at) for it, at in parts]

    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if is_causal else attn_mask
    if mask is not None and mask.dim() == 3:
        mask = mask.reshape(-1, num_heads, mask.size(1), mask.size(2))
    if key_padding_mask is not None:
        padding = key_padding_mask.reshape(-1, 1, 1, key.size(0))
        mask = padding if mask is None else mask + padding
    heads = [_in_heads(it, num_heads).permute(1, 2, 0, 3) for it in projected]
    mixed, shares = _mix(kernels, heads, mask, is_causal, need_weights, average_attn_weights)
    result = kernels.linear(_merged(mixed.permute(2, 0, 1, 3)), out_proj_weight, out_proj_bias)
    if is_batched:
        return result, shares
    return result.squeeze(1), None if shares is None else shares.squeeze(0)


def _fit(inputs: Sequence[Tensor], width: int, heads: int, padding: Any, mask: Any) -> bool:
    """The modules have by now made their masks additive."""
    query, key, value = inputs
    if any(it.is_nested or it.dim() != query.dim() or 0 in it.shape for it in inputs):
        return False
    if query.dim() not in (2, 3) or query.shape[-1] != width or width % heads:
        return False
    batch, scores = query.shape[1:-1], (query.shape[0], key.shape[0])
    return (
        key.shape[:-1] == value.shape[:-1] == (scores[1], *batch)
        and all(it is None or it.dtype == query.dtype for it in (padding, mask))
        and (padding is None or padding.shape == (*batch, scores[1]))
        and (mask is None or mask.shape == (*[math.prod(batch) * heads][: mask.dim() - 2], *scores))
    )


def _in_heads(rows: Tensor, heads: int) -> Tensor:
    return rows.view(rows.size(0), rows.size(1), heads, -1)


def _merged(heads: Tensor) -> Tensor:
    return heads.contiguous().flatten(2)


def _mix(
    kernels: Kernels,
    heads: Sequence[Tensor],
    mask: Tensor | None,
    is_causal: bool = False,
    gives_shares: bool = False,
    averages: bool = False,
) -> Attended:
    if not gives_shares:
        return kernels.attention(*heads, mask, 0.0, is_causal), None
    query, key, value = heads
    scores = query.mul(1 / math.sqrt(query.shape[-1])).matmul(key.transpose(2, 3))
    if mask is not None:  # whose dtype differs under autocast
        scores = scores.add(mask if mask.dtype == scores.dtype else mask.to(scores.dtype))
    shares = scores.softmax(-1)
    return shares.matmul(value), shares.mean(1) if averages else shares


def attend_as_fused(
    kernels: Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    averages: bool = True,
    mask_type: int | None = None,
) -> Attended | None:
    """The fast path of ``MultiheadAttention``, whose tensors have their batch first."""
    if query.is_nested or not (query is key is value and _fit_fused(query, width, heads, mask)):
        return None
    projected = kernels.linear(query.contiguous(), in_weight, in_bias)
    mixed, shares = _mix_as_fused(kernels, projected, heads, mask, need_weights, averages)
    return kernels.linear(mixed, out_weight, out_bias), shares


def _fit_fused(input: Tensor, width: int, heads: int, mask: Tensor | None) -> bool:
    if input.dim() != 3 or input.shape[2] != width or 0 in input.shape:
        return False
    batch, length, _ = input.shape
    if mask is None:
        return True
    return mask.shape == ((batch, length) if mask.dim() == 2 else (batch, heads, length, length))


def _mix_as_fused(
    kernels: Kernels, projected: Tensor, heads: int, mask: Any, *of_shares: bool
) -> Attended:
    """Here a mask hides wherever it is not zero, and a row that is all hidden gives NaN."""
    if mask is not None:
        mask = mask.unsqueeze(1).unsqueeze(1) if mask.dim() == 2 else mask
        if mask.stride()[:2] == (0, 0):
            mask = mask[:1, :1]
        hidden = mask.ne(0)
        mask = torch.zeros_like(mask, dtype=projected.dtype).masked_fill(hidden, -math.inf)
        mask = mask.masked_fill(hidden.all(-1, True), math.nan)
    parts = [_in_heads(it, heads).transpose(1, 2) for it in projected.chunk(3, -1)]
    mixed, shares = _mix(kernels, parts, mask, False, *of_shares)
    return _merged(mixed.transpose(1, 2)), shares


def encode_as_fused(
    kernels: Kernels,
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    *rest: Any,
) -> Tensor | None:
    """The fast path of ``TransformerEncoderLayer``. Nested sequences share their products."""
    first_norm, second_norm, up, down = (rest[at : at + 2] for at in range(0, 8, 2))
    mask, lengths = rest[8], None
    if source.is_nested:
        if source.layout is not torch.strided or mask is not None or not source.numel():
            return None
        lengths = [len(sequence) for sequence in source.unbind()]
        source = torch.cat(source.unbind()).unsqueeze(0)
    if not _fit_fused(source, width, heads, mask):
        return None

    def attention(input: Tensor, residual: Tensor) -> Tensor:
        projected = kernels.linear(input, in_weight, in_bias)
        sequences = [projected] if lengths is None else projected.split([*filter(None, lengths)], 1)
        parts = [_mix_as_fused(kernels, it, heads, mask)[0] for it in sequences]
        mixed = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        # Eager adds in place, so under autocast the sum has the product's dtype.
        residual = residual if residual.dtype == mixed.dtype else residual.to(mixed.dtype)
        return kernels.linear(mixed, out_weight, out_bias, residual=residual)

    def feed_forward(input: Tensor, residual: Tensor) -> Tensor:
        lifted = kernels.linear(input, *up, activation="gelu" if uses_gelu else "relu")
        return kernels.linear(lifted, *down, residual=residual)

    rows = source.contiguous()
    for block, norm in ((attention, first_norm), (feed_forward, second_norm)):
        if norm_first:
            rows = block(kernels.layer_norm(rows, (width,), *norm, eps), rows)
        else:
            rows = kernels.layer_norm(block(rows, rows), (width,), *norm, eps)
    return rows if lengths is None else torch.nested.as_nested_tensor([*rows[0].split(lengths)])
