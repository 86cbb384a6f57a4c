"""Scaled dot-product attention for the compile backend: two products and a softmax in one plan.

It has no public function and no gradient. `fits` says which calls it takes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.ops import arguments, fusion
from primcache.ops.arguments import require
from primcache.ops.row_product import SERIAL_BELOW
from primcache.runtime.layout import Dims, Meta, broadcast_shape
from primcache.runtime.operator import NO_GRADIENT, Lowering, Operand, Operator
from primcache.runtime.program import RESULT, Algorithm, Grid, Place, Problem, Program

LENGTHS = range(2, 513)
"""Of queries and keys. torch's kernel wins on a single query, and never holds all the scores."""

# Lengths are padded to multiples of these, so that a new length seldom needs a new kernel.
_QUERY_STEP, _KEY_STEP = 8, 16
_SCORES_AT_ONCE = 2**18
_FLOAT = torch.float32.itemsize


class _Attention(NamedTuple):
    query: Meta
    key: Meta
    value: Meta
    mask: Meta | None
    result: Meta
    """All are batch by heads by positions by features; the mask's features are the keys."""
    scale: float
    threads: int

    def program(self) -> Program:
        program = Program()
        for slot, meta in enumerate((self.query, self.key, self.value, self.mask, self.result)):
            program.slot(slot, meta)
        # NaN or infinity among the scores, and a row with no key left, raise the flag in softmax.
        program.watch = "decides"
        batch, heads, queries, _ = self.query.shape
        scores = heads * _round_up(queries, _QUERY_STEP) * _round_up(self.key.shape[2], _KEY_STEP)
        group = max(1, _SCORES_AT_ONCE // scores)
        most_scratch = 0
        for first in range(0, batch, group):
            program.scratch_bytes = 0  # each group takes over the memory of the one before
            self._add_steps(program, first, min(group, batch - first))
            most_scratch = max(most_scratch, program.scratch_bytes)
        program.scratch_bytes = most_scratch
        return program

    def _add_steps(self, program: Program, first: int, count: int) -> None:
        (_, heads, queries, width), keys = self.query.shape, self.key.shape[2]
        rows, columns = _round_up(queries, _QUERY_STEP), _round_up(keys, _KEY_STEP)

        def stack(*matrix: int, order: Dims | None = None) -> Meta:
            return Meta.dense((count * heads, *matrix), torch.float32, order)

        def packed_strides(length: int, features: int) -> Dims:
            return _in_bytes(Meta.dense((count, heads, length, features), torch.float32))

        def start(slot: int, meta: Meta) -> Place:
            return Place(slot, first * _in_bytes(meta)[0])

        def gather(slot: int, meta: Meta, length: int) -> Place:
            """A dense copy, padded with zeros: oneDNN 3.2 mishandles gaps between matrices."""
            copy, strides = (
                program.scratch(stack(length, width).span),
                packed_strides(length, width),
            )
            given, row = meta.shape[2], width * _FLOAT
            program.copy(
                start(slot, meta), copy, row, Grid((count, heads, given), _in_bytes(meta), strides)
            )
            program.zero(
                copy.after(given * row),
                (length - given) * row,
                Grid((count, heads, 1), result=strides),
            )
            return copy

        query, key = gather(0, self.query, rows), gather(1, self.key, columns)
        value = gather(2, self.value, columns)
        narrow, wide = stack(rows, width), stack(rows, columns)
        threads = arguments.threads_for(wide.numel * width, self.threads, SERIAL_BELOW)
        scores = program.scratch(wide.span)
        transposed = stack(width, columns, order=(0, 2, 1))
        program.run(
            Problem("matmul", threads, narrow, wide, transposed, scale=self.scale),
            query,
            scores,
            key,
        )

        each_row = Grid((count, heads, queries), result=packed_strides(rows, columns))
        program.exclude(scores.after(keys * _FLOAT), columns - keys, each_row)
        if self.mask is not None:
            grid = each_row._replace(source=_in_bytes(self.mask))
            program.mask(start(3, self.mask), self.mask.dtype, scores, keys, grid)
        flat = Meta.dense((count * heads * rows, columns), torch.float32)
        softmax = Problem("softmax", threads, flat, flat, algorithm=Algorithm("softmax_accurate"))
        program.run(softmax, scores, scores)

        program.run(
            Problem("matmul", threads, wide, narrow, stack(columns, width)), scores, query, value
        )
        grid = Grid((count, heads, queries), packed_strides(rows, width), _in_bytes(self.result))
        program.copy(query, start(RESULT.slot, self.result), width * _FLOAT, grid)


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _in_bytes(meta: Meta) -> Dims:
    return tuple(stride * meta.dtype.itemsize for stride in meta.strides[:3])


def fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether a call that torch accepts is one that this operator computes, and faster."""
    if not query.dim() == key.dim() == value.dim() == 4 or query.dtype != torch.float32:
        return False
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    return (
        queries in LENGTHS
        and keys in LENGTHS
        and query.numel() > 0
        and key.shape == value.shape == (batch, heads, keys, width)
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
        and (
            mask is None
            or (mask.dim() in (2, 4) and (mask.shape[-1], mask.stride(-1)) == (keys, 1))
        )
    )


def _lower(
    threads: int, query: Operand, key: Operand, value: Operand, mask: Operand, scale: float | None
) -> Lowering:
    fusion.require_one_dtype(query, key, value)
    query, key, value = map(arguments.tensor, (query, key, value))
    scale = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    require(arguments.is_real(scale), "the scale is no finite number")
    if isinstance(mask, Meta):
        shape = (*query.shape[:3], key.shape[2])
        require(broadcast_shape(mask.shape, shape) == shape, "the mask doesn't fit the scores")
        require(mask.dtype in (torch.bool, torch.float32), "the mask has another dtype")
        mask = Meta(shape, mask.strides_in(shape), mask.dtype)
    assert mask is None or isinstance(mask, Meta)
    # A query whose rows overlap may not have its features last in its own order.
    order = (*(dim for dim in query.order if dim != 3), 3)
    result = Meta.dense(query.shape, query.dtype, order)
    work = _Attention(query, key, value, mask, result, float(scale), threads)
    return Lowering(result, work, family=(query.shape[1], query.shape[3]))


ATTENTION = Operator(
    name="attention",
    family="dense",
    operands=("query", "key", "value", "mask?"),
    attributes={"scale": "float?"},
    reference=lambda query, key, value, mask, scale: F.scaled_dot_product_attention(
        query, key, value, mask, scale=scale
    ),
    lower=_lower,
    gradient=NO_GRADIENT,
)
