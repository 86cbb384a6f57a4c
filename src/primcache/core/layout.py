"""Arithmetic on shapes and strides. Nothing here touches a tensor's data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from primcache.core.dtypes import DType

Dims = tuple[int, ...]


class Meta(NamedTuple):
    """What a tensor looks like, without its data."""

    shape: Dims
    strides: Dims
    dtype: DType

    @classmethod
    def dense(cls, shape: Dims, dtype: DType, order: Sequence[int] | None = None) -> Meta:
        """A tensor with no gaps, whose dimensions go from outermost to innermost in `order`."""
        strides = [0] * len(shape)
        step = 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = step
            step *= shape[dim] or 1
        return cls(shape, tuple(strides), dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """Bytes from the start of the first element to the end of the last."""
        last = 0
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not size:
                return 0
            last += (size - 1) * stride
        return (last + 1) * self.dtype.itemsize

    @property
    def order(self) -> Dims:
        """The dimensions from outermost to innermost in memory."""
        if self.is_dense_in(range(len(self.shape))):
            return tuple(range(len(self.shape)))
        return _common_order(self.shape, [self.strides])

    def is_dense_in(self, order: Sequence[int]) -> bool:
        step = 1
        for dim in reversed(order):
            if self.shape[dim] != 1 and self.strides[dim] != step:
                return False
            step *= self.shape[dim]
        return True

    def matches(self, other: Meta) -> bool:
        """Whether both put the same elements at the same offsets."""
        if self == other:
            return True
        return (
            self.shape == other.shape
            and self.dtype == other.dtype
            and all(
                size == 1 or mine == theirs
                for size, mine, theirs in zip(self.shape, self.strides, other.strides, strict=True)
            )
        )

    def strides_in(self, shape: Dims) -> Dims:
        """The strides of this tensor once it is broadcast to `shape`."""
        missing = len(shape) - len(self.shape)
        return (0,) * missing + tuple(
            stride if size == full else 0
            for size, stride, full in zip(self.shape, self.strides, shape[missing:], strict=True)
        )


def channels_last_order(rank: int) -> Dims:
    return (0, *range(2, rank), 1)


def broadcast_shape(first: Dims, second: Dims) -> Dims | None:
    """The shape that both broadcast to, or None if there is none."""
    if first == second:
        return first
    rank = max(len(first), len(second))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (first, second)]
    pairs = list(zip(*padded, strict=True))
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def elementwise_result(shape: Dims, dtype: DType, operands: Sequence[Meta]) -> Meta:
    """The layout that eager gives to the result of an elementwise operator."""
    if all(operand.shape == shape for operand in operands):
        orders: list[Sequence[int]] = [range(len(shape))]
        if len(shape) == 4:
            orders.append(channels_last_order(4))
        for order in orders:
            if all(operand.is_dense_in(order) for operand in operands):
                return Meta.dense(shape, dtype, order)
        first = operands[0]
        if all(other.strides == first.strides for other in operands) and first.is_dense_in(
            first.order
        ):
            return Meta(shape, first.strides, dtype)
    strides = [operand.strides_in(shape) for operand in operands]
    return Meta.dense(shape, dtype, _common_order(shape, strides))


def _common_order(shape: Dims, strides: Sequence[Dims]) -> Dims:
    """Eager's order of dimensions: the first operand that tells two apart decides between them.

    Broadcast dimensions compare with nothing, so this is no total order and `sorted` won't do.
    """

    def is_outside(dim: int, other: int) -> bool | None:
        for operand in strides:
            if operand[dim] and operand[other]:
                if operand[dim] != operand[other]:
                    return operand[dim] > operand[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    inner_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        moving = start
        for position in reversed(range(start)):
            outside = is_outside(inner_first[position], inner_first[moving])
            if outside:
                inner_first[position], inner_first[moving] = (
                    inner_first[moving],
                    inner_first[position],
                )
                moving = position
            elif outside is not None:
                break
    return tuple(reversed(inner_first))


def coalesce(shape: Dims, order: Sequence[int], *strides: Dims) -> tuple[Dims, ...]:
    """The shape and each of `strides` in `order`, less size-1 dimensions, with neighbours merged.

    Besides sharing plans, this keeps oneDNN right: odd strides on a size-1 dimension can make it
    report success and write nothing.
    """
    merged: list[list[int]] = []
    for dim in order:
        size = shape[dim]
        if size == 1:
            continue
        steps = [operand[dim] for operand in strides]
        if merged and merged[-1][1:] == [step * size for step in steps]:
            merged[-1] = [merged[-1][0] * size, *steps]
        else:
            merged.append([size, *steps])
    return tuple(zip(*merged or [[1] * (len(strides) + 1)], strict=True))
