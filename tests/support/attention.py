"""Calls of attention in every form, and its error bound."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.comparison import assert_same_format
from support.dense import assert_within

import primcache

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = ["dense", "dense", "positions first", "joined", "cache", "features apart", "transposed"]
MASKS = ["none", "random", "triangle", "window", "padding"]


class Call(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: Any = None
    is_causal: bool = False
    scale: Any = None
    enable_gqa: bool = False

    def ours(self):
        return primcache.scaled_dot_product_attention(**self._asdict())

    def eager(self):
        return F.scaled_dot_product_attention(**self._asdict())


def laid_out(shape, layout, dtype):
    *outer, length, width = shape

    def values(*sizes):
        return torch.randn(sizes).to(dtype)

    if layout == "positions first":
        return values(length, *outer, width).movedim(0, -2)
    if layout == "joined" and outer:
        wide = values(*outer[:-1], length, 3 * outer[-1], width)
        return wide[..., outer[-1] : 2 * outer[-1], :].transpose(-3, -2)
    if layout == "cache":
        return values(*outer, length + 5, width)[..., :length, :]
    if layout == "features apart":
        return values(*shape, 2)[..., 0]
    if layout == "transposed":
        return values(*outer, width, length).mT
    return values(*shape)


@st.composite
def _masks(draw, outer, queries, keys, dtype):
    kind = draw(st.sampled_from(MASKS))
    if kind == "none":
        return None
    outer = [draw(st.sampled_from([1, size])) for size in outer]
    outer = outer[draw(st.sampled_from([0, 0, 1, len(outer)])) :]
    behind = torch.arange(queries)[:, None] + (keys - queries) - torch.arange(keys)
    keep = {
        "random": torch.rand(*outer, queries, draw(st.sampled_from([keys, keys, 1]))) < 0.7,
        "triangle": (behind >= 0).expand(*outer, -1, -1),
        "window": ((behind >= 0) & (behind < 9)).expand(*outer, -1, -1),
        "padding": torch.arange(keys) >= torch.randint(keys + 1, (*outer, 1, 1)),
    }[kind]
    dtype = draw(st.sampled_from([torch.bool, dtype, torch.float32]))
    if dtype != torch.bool:
        kept = torch.randn(keep.shape) * draw(st.sampled_from([0, 1]))
        keep = kept.to(dtype).masked_fill(~keep, -math.inf)
    return keep.mT.contiguous().mT if draw(st.integers(0, 4)) == 4 else keep


@st.composite
def calls(draw, dtypes=DTYPES):
    dtype = draw(st.sampled_from(dtypes))
    lengths = st.integers(1, 50) | st.sampled_from([1, 2, 64, 129, 300])
    widths = st.sampled_from([1, 5, 16, 32, 33, 64, 104])
    queries, keys, width = draw(lengths), draw(lengths), draw(widths)
    rank = draw(st.sampled_from([4, 4, 4, 2, 3, 5]))
    outer = shared = [draw(st.sampled_from([1, 2, 3])) for _ in range(rank - 2)]
    enable_gqa = rank > 2 and draw(st.booleans())
    if enable_gqa:
        outer = [*outer[:-1], outer[-1] * draw(st.sampled_from([1, 2, 3]))]
    is_usual = draw(st.integers(0, 2)) < 2

    def operand(sizes, length, features):
        if not is_usual:
            sizes = [draw(st.sampled_from([size, size, 1])) for size in sizes]
        layout = draw(st.sampled_from(LAYOUTS[:5] if is_usual else LAYOUTS))
        return laid_out((*sizes, length, features), layout, dtype)

    query = laid_out((*outer, queries, width), draw(st.sampled_from(LAYOUTS)), dtype)
    key = operand(shared, keys, width)
    value = operand(shared, keys, width if is_usual else draw(widths))
    mask = draw(_masks(outer, queries, keys, dtype))
    takes_both = rank == 4 and is_usual and query.stride(-1) == 1
    is_causal = draw(st.booleans()) and (mask is None or (takes_both and mask.dim() != 3))
    scale = draw(st.sampled_from([None, 0.3] if is_causal else [None, 0.3, -1.0]))
    return Call(query, key, value, mask, is_causal, scale, enable_gqa)


def rounding_of(call):
    """The exact result, and the bounds of both products and the softmax, carried through to it."""
    query, key, value = (tensor.double() for tensor in call[:3])
    mask = call.attn_mask
    is_additive = mask is not None and mask.is_floating_point()
    wide = call._replace(query=query, key=key, attn_mask=mask.double() if is_additive else mask)
    exact, size = (wide._replace(value=each).eager() for each in (value, value.abs()))
    if call.enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if call.scale is None else abs(call.scale)
    scores = scale * (query.abs() @ key.abs().mT).amax(-1, keepdim=True)
    roundings = 2 * (query.shape[-1] + 2) * scores + 2 * key.shape[-2]
    return exact, roundings * 2.0**-24 * size


def assert_attention(actual, call):
    """A repair leaves eager's very values, which in 16 bits may be further from the exact ones."""
    eager, (exact, rounding) = call.eager(), rounding_of(call)
    assert_same_format(actual, eager)
    assert_within(actual, torch.where(actual == eager, eager.double(), exact), rounding)
