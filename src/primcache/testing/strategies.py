"""Hypothesis strategies for strided and aliased tensors. Needs the ``testing`` extra.

::

    @given(strategies.tensors(special=True))
    def test_my_activation(x):
        torch.testing.assert_close(my_activation(x), F.mish(x), equal_nan=True)

Values come from a drawn seed, and torch's global generator is left alone. A failing example
shrinks towards a small contiguous tensor, and its strides and offset are printed with it.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

try:
    from hypothesis import note
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError(
        "primcache.testing.strategies needs an extra: pip install hypothesis"
    ) from error

__all__ = ["Views", "broadcastable_to", "overlapping_views", "shapes", "special_values", "tensors"]

_Shape = tuple[int, ...]
_Value = TypeVar("_Value")

# Around the widths of vector registers, where kernels switch to their tail loops.
_AWKWARD_SIDES = (7, 8, 9, 15, 16, 17, 31, 33, 65)
_MARGIN = 16


class Views(NamedTuple):
    """Tensors that live in one buffer."""

    buffer: Tensor
    """One-dimensional, with elements that belong to no view before and after the views."""
    views: tuple[Tensor, ...]


@st.composite
def shapes(
    draw: st.DrawFn,
    *,
    min_rank: int = 0,
    max_rank: int = 6,
    min_side: int = 1,
    max_elements: int = 2048,
) -> _Shape:
    """Shapes rich in sides of 1 and near a vector's width. ``min_side=0`` adds empty ones."""
    if not 0 <= min_rank <= max_rank or min_side < 0 or min_side**max_rank > max_elements:
        raise ValueError(
            "expected 0 <= min_rank <= max_rank, min_side >= 0 and min_side ** max_rank <= "
            f"max_elements, got {min_rank=}, {max_rank=}, {min_side=}, {max_elements=}"
        )
    side = st.integers(min_side, min_side + 4) | st.sampled_from(_AWKWARD_SIDES)
    rank = draw(st.integers(min_rank, max_rank))
    sides: list[int] = []
    for later in reversed(range(rank)):
        room = max_elements // (math.prod(filter(None, sides)) * max(min_side, 1) ** later)
        sides.append(max(min_side, min(draw(side), room)))
    return tuple(draw(st.permutations(sides)))


@st.composite
def broadcastable_to(draw: st.DrawFn, shape: _Shape) -> _Shape:
    """Shapes that broadcast to `shape`: leading dimensions dropped, and others set to 1."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(1 if draw(st.booleans()) else side for side in kept)


def special_values(dtype: torch.dtype = torch.float32) -> st.SearchStrategy[float]:
    """NaN, infinities, zeros, subnormal and extreme numbers, and those where ``exp`` gives out."""
    limits = torch.finfo(dtype)
    magnitudes = (math.inf, 0.0, limits.tiny / 4, limits.tiny, limits.max, 20.0, 88.5, 104.0)
    return st.sampled_from([math.nan, *(sign * size for size in magnitudes for sign in (1, -1))])


@st.composite
def tensors(
    draw: st.DrawFn,
    shape: _Shape | st.SearchStrategy[_Shape] | None = None,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] = torch.float32,
    *,
    special: bool = False,
    broadcast: bool = True,
    scale: float = 3.0,
) -> Tensor:
    """CPU tensors in any layout, each in the middle of a larger storage of its own.

    Dimensions may be permuted and have gaps, those of size 1 have any stride, and with `broadcast`
    some have stride 0 (turn it off for a destination). Values are normal with deviation `scale`;
    `special` puts up to three of `special_values` among those of a floating dtype.
    """
    sizes = _drawn(draw, shapes() if shape is None else shape)
    strides = draw(_strides(sizes, broadcast))
    offset = _MARGIN + draw(st.integers(0, 17))
    buffer = _buffer(draw, offset + _reach(sizes, strides) + _MARGIN, _drawn(draw, dtype), scale)
    return _view(draw, buffer, sizes, strides, offset, special)


@st.composite
def overlapping_views(
    draw: st.DrawFn,
    shape: _Shape | st.SearchStrategy[_Shape] | None = None,
    dtype: torch.dtype | st.SearchStrategy[torch.dtype] = torch.float32,
    *,
    count: int = 2,
    special: bool = False,
    scale: float = 3.0,
) -> Views:
    """`count` views of one buffer, all of one shape.

    The first is fit to be a destination: each of its elements has an address of its own. Each of
    the others is the same elements, or lies shifted against it, interleaved with it, next to it,
    or across it in another layout, which may be a broadcast one.
    """
    if count < 1:
        raise ValueError(f"expected a count of at least 1, got {count}")
    sizes = _drawn(draw, shapes(max_rank=4, max_elements=512) if shape is None else shape)
    first = draw(_strides(sizes, broadcast=False))
    layouts = [(first, 0)]
    for _ in range(count - 1):
        strides = draw(st.just(first) | _strides(sizes, broadcast=True))
        before, after = -_reach(sizes, strides), _reach(sizes, first)
        edges = [0, 1, -1, before, before + 1, after, after - 1, *first]
        layouts.append(
            (strides, draw(st.just(0) | st.sampled_from(edges) | st.integers(before, after)))
        )
    origin = _MARGIN - min(start for _, start in layouts)
    end = origin + max(start + _reach(sizes, strides) for strides, start in layouts)
    buffer = _buffer(draw, end + _MARGIN, _drawn(draw, dtype), scale)
    views = [
        _view(draw, buffer, sizes, strides, origin + start, special) for strides, start in layouts
    ]
    return Views(buffer, tuple(views))


def _drawn(draw: st.DrawFn, value: _Value | st.SearchStrategy[_Value]) -> _Value:
    return draw(value) if isinstance(value, st.SearchStrategy) else value


@st.composite
def _strides(draw: st.DrawFn, shape: _Shape, broadcast: bool) -> _Shape:
    dims = list(range(len(shape)))
    order = draw(st.permutations(dims)) if draw(st.booleans()) else dims
    # Most tensors are dense, since only those reach a kernel without a copy.
    form = draw(st.sampled_from(["dense", "dense", "gapped", *["broadcast"] * broadcast]))
    strides, step, gaps = [0] * len(shape), 1, 0
    for dim in reversed(order):
        if shape[dim] == 1:
            strides[dim] = draw(st.just(step) | st.integers(0, 99))
        elif form != "broadcast" or not draw(st.booleans()):
            if form == "gapped" and gaps < 2 and draw(st.booleans()):
                step = draw(st.sampled_from([2 * step, step + 1, step + 3]))
                gaps += 1
            strides[dim] = step
            step *= max(shape[dim], 1)
    return tuple(strides)


def _reach(shape: _Shape, strides: _Shape) -> int:
    """Elements from the first to just past the last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _buffer(draw: st.DrawFn, length: int, dtype: torch.dtype, scale: float) -> Tensor:
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    drawn_as = dtype if dtype.is_complex or dtype == torch.float64 else torch.float32
    values = torch.randn(length, generator=generator, dtype=drawn_as, device="cpu") * scale
    if dtype == torch.bool:
        return values > 0
    return (values if dtype.is_signed else values.abs()).to(dtype)


def _view(
    draw: st.DrawFn, buffer: Tensor, shape: _Shape, strides: _Shape, offset: int, special: bool
) -> Tensor:
    note(f"{buffer.dtype} view: {shape=}, {strides=}, {offset=}")
    view = buffer.as_strided(shape, strides, offset)
    if special and view.is_floating_point() and view.numel():
        for value in draw(st.lists(special_values(view.dtype), max_size=3)):
            view[tuple(draw(st.integers(0, size - 1)) for size in shape)] = value
    return view
