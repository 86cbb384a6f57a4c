"""Scaled dot-product attention: two products and a softmax in one plan."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution, Stage
from primcache.core.steps import (
    MOST_BYTES,
    RESULT,
    Algorithm,
    Copy,
    Fill,
    Grid,
    Mask,
    Onednn,
    Place,
    Primitive,
    Steps,
)
from primcache.kernels import processor
from primcache.kernels.widening import widened

_LENGTHS = range(2, 513)
"""Of queries and keys. torch's kernel wins on a single query, and never holds all the scores."""

# Lengths are padded to multiples of these, so that a new length seldom needs a new kernel.
_QUERY_STEP, _KEY_STEP = 8, 16
_SCORES_AT_ONCE = 2**18
_FLOAT = FLOAT32.itemsize


class Attention(NamedTuple):
    query: Meta
    key: Meta
    value: Meta
    mask: Meta | None
    result: Meta
    """All are batch by heads by positions by features; the mask's features are the keys."""
    scale: float
    threads: int

    @property
    def family(self) -> Dims:
        return self.query.shape[1], self.query.shape[3]

    def add_steps(self, steps: Steps, first: int, count: int) -> None:
        """For `count` members of the batch, from `first` on."""
        (_, heads, queries, width), keys = self.query.shape, self.key.shape[2]
        rows, columns = _round_up(queries, _QUERY_STEP), _round_up(keys, _KEY_STEP)

        def stack(*matrix: int, order: Dims | None = None) -> Meta:
            return Meta.dense((count * heads, *matrix), FLOAT32, order)

        def packed_strides(length: int, features: int) -> Dims:
            return _in_bytes(Meta.dense((count, heads, length, features), FLOAT32))

        def start(slot: int, meta: Meta) -> Place:
            return Place(slot, first * _in_bytes(meta)[0])

        def gather(slot: int, meta: Meta, length: int) -> Place:
            """A dense copy, padded with zeros: oneDNN 3.2 mishandles gaps between matrices."""
            copy, strides = (
                steps.scratch(stack(length, width).span),
                packed_strides(length, width),
            )
            given, row = meta.shape[2], width * _FLOAT
            grid = Grid((count, heads, given), _in_bytes(meta), strides)
            steps.add(Copy(start(slot, meta), copy, row, grid))
            grid = Grid((count, heads, 1), result=strides)
            steps.add(Fill(copy.after(given * row), (length - given) * row, grid))
            return copy

        query, key = gather(0, self.query, rows), gather(1, self.key, columns)
        value = gather(2, self.value, columns)
        narrow, wide = stack(rows, width), stack(rows, columns)
        threads = processor.threads_for(
            wide.numel * width, self.threads, processor.SERIAL_MULTIPLICATIONS
        )
        scores = steps.scratch(wide.span)
        transposed = stack(width, columns, order=(0, 2, 1))
        product = Primitive("matmul", threads, narrow, wide, transposed, scale=self.scale)
        steps.add(Onednn(product, query, scores, key))

        each_row = Grid((count, heads, queries), result=packed_strides(rows, columns))
        steps.add(Fill(scores.after(keys * _FLOAT), (columns - keys) * _FLOAT, each_row, -math.inf))
        if self.mask is not None:
            shape = (*self.query.shape[:3], keys)
            mask = Meta(shape, self.mask.strides_in(shape), self.mask.dtype)
            grid = each_row._replace(source=_in_bytes(mask))
            steps.add(Mask(start(3, mask), mask.dtype, scores, keys, grid))
        flat = Meta.dense((count * heads * rows, columns), FLOAT32)
        softmax = Primitive("softmax", threads, flat, flat, algorithm=Algorithm("softmax_accurate"))
        steps.add(Onednn(softmax, scores, scores))

        product = Primitive("matmul", threads, wide, narrow, stack(columns, width))
        steps.add(Onednn(product, scores, query, value))
        grid = Grid((count, heads, queries), packed_strides(rows, width), _in_bytes(self.result))
        steps.add(Copy(query, start(RESULT.slot, self.result), width * _FLOAT, grid))


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _in_bytes(meta: Meta) -> Dims:
    return tuple(stride * meta.dtype.itemsize for stride in meta.strides[:3])


def _stage_features(meta: Meta | None, count: int) -> Stage | None:
    """The steps read each position's features side by side."""
    if meta is None or (meta.shape[-1] == count and (count == 1 or meta.strides[-1] == 1)):
        return None
    return Stage(Meta.dense((*meta.shape[:-1], count), meta.dtype))


def _stages(problem: Attention) -> tuple[Stage | None, ...]:
    (*_, keys, width) = problem.key.shape
    return tuple(map(_stage_features, problem[:4], (width, width, width, keys)))


def _torch_wins(problem: Attention) -> bool:
    lengths = problem.query.shape[2], problem.key.shape[2]
    return any(length not in _LENGTHS for length in lengths) or any(_stages(problem))


def _by_onednn(problem: Attention) -> Solution:
    stages = _stages(problem)
    staged: list[Any] = [
        stage.copy if stage else meta for stage, meta in zip(stages, problem[:4], strict=True)
    ]
    problem = Attention._make((*staged, *problem[4:]))
    steps = Steps()
    for slot, meta in enumerate((*staged, problem.result)):
        steps.slot(slot, meta)
    # NaN or infinity among the scores, and a row with no key left, raise the flag in softmax.
    steps.watch = "decides"
    (batch, heads, queries, _), keys = problem.query.shape, problem.key.shape[2]
    scores = heads * _round_up(queries, _QUERY_STEP) * _round_up(keys, _KEY_STEP)
    if scores * _FLOAT > MOST_BYTES:
        raise Unsupported("too-large", f"{scores * _FLOAT} bytes of scores")
    group = max(1, _SCORES_AT_ONCE // scores)
    most_scratch = 0
    for first in range(0, batch, group):
        steps.scratch_bytes = 0  # each group takes over the memory of the one before
        problem.add_steps(steps, first, min(group, batch - first))
        most_scratch = max(most_scratch, steps.scratch_bytes)
    steps.scratch_bytes = most_scratch
    return Solution(steps, stages)


_IN_FLOAT32 = Candidate("onednn", _by_onednn, lambda problem: problem.result.dtype == FLOAT32)
CANDIDATES = (
    Candidate("torch", None, _torch_wins),
    widened(_IN_FLOAT32, dtype_of=lambda problem, slot: problem[slot].dtype),
    _IN_FLOAT32,
)
