"""Attention by oneDNN: two float32 products and a softmax in one plan, which holds the scores."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import BOOL, FLOAT32, LARGEST
from primcache.core.errors import Unsupported
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution, Stage
from primcache.core.primitive import (
    MOST_BYTES,
    SERIAL_MULTIPLICATIONS,
    Algorithm,
    Primitive,
    threads_for,
)
from primcache.core.steps import RESULT, Copy, Fill, Grid, Mask, Onednn, Place
from primcache.kernels.attention import Attention

_MOST_FOR_ALL_HEADS = 512
"""With more queries or keys, the heads take turns."""

# Lengths are padded to multiples of these, so that a new length seldom needs a new kernel.
_QUERY_STEP, _KEY_STEP = 8, 16
_SCORES_AT_ONCE = 2**18
_FLOAT = FLOAT32.itemsize


class _Part(NamedTuple):
    """A tensor's share of one round of steps: members by heads by positions by features."""

    place: Place
    meta: Meta


def _add_round(steps: Steps, problem: Attention, parts: dict[int, _Part]) -> None:
    """`parts` are by slot."""
    count, heads, queries, width = parts[0].meta.shape
    keys, value_width = parts[2].meta.shape[2:]
    rows, columns = _round_up(queries, _QUERY_STEP), _round_up(keys, _KEY_STEP)

    def stack(*matrix: int, order: Dims | None = None) -> Meta:
        return Meta.dense((count * heads, *matrix), FLOAT32, order)

    def packed_strides(length: int, features: int) -> Dims:
        return _in_bytes(Meta.dense((count, heads, length, features), FLOAT32))

    def gather(part: _Part, length: int) -> Place:
        """A dense copy, padded with zeros: oneDNN 3.2 mishandles gaps between matrices."""
        given, features = part.meta.shape[2:]
        copy = steps.scratch(stack(length, features).span)
        strides, row = packed_strides(length, features), features * _FLOAT
        grid = Grid((count, heads, given), _in_bytes(part.meta), strides)
        steps.add(Copy(part.place, copy, row, grid))
        grid = Grid((count, heads, 1), result=strides)
        steps.add(Fill(copy.after(given * row), (length - given) * row, grid))
        return copy

    query, key, value = gather(parts[0], rows), gather(parts[1], columns), gather(parts[2], columns)
    wide, narrow = stack(rows, columns), stack(rows, value_width)
    work = wide.numel * width
    threads = threads_for(work, problem.threads, SERIAL_MULTIPLICATIONS)
    scores, transposed = steps.scratch(wide.span), stack(width, columns, order=(0, 2, 1))
    product = Primitive(
        "matmul", threads, stack(rows, width), wide, transposed, scale=problem.scale
    )
    steps.add(Onednn(product, query, scores, key))

    each_row = Grid((count, heads, queries), result=packed_strides(rows, columns))
    steps.add(Fill(scores.after(keys * _FLOAT), (columns - keys) * _FLOAT, each_row, -math.inf))
    if mask := parts.get(3):
        grid = each_row._replace(source=_in_bytes(mask.meta))
        steps.add(Mask(mask.place, mask.meta.dtype, scores, keys, grid))
    if problem.is_causal:
        # Each row's mask is a window on one run of zeros and then minus infinities.
        ramp = steps.scratch((queries + keys) * _FLOAT)
        steps.add(Fill(ramp, queries * _FLOAT))
        steps.add(Fill(ramp.after(queries * _FLOAT), keys * _FLOAT, value=-math.inf))
        grid = each_row._replace(source=(0, 0, -_FLOAT))
        steps.add(Mask(ramp.after((queries - 1) * _FLOAT), FLOAT32, scores, keys, grid))
    flat = Meta.dense((count * heads * rows, columns), FLOAT32)
    softmax = Primitive("softmax", threads, flat, flat, algorithm=Algorithm("softmax_accurate"))
    steps.add(Onednn(softmax, scores, scores))

    sums = query if value_width <= width else steps.scratch(narrow.span)
    product = Primitive("matmul", threads, wide, narrow, stack(columns, value_width))
    steps.add(Onednn(product, scores, sums, value))
    result = parts[RESULT.slot]
    grid = Grid((count, heads, queries), packed_strides(rows, value_width), _in_bytes(result.meta))
    steps.add(Copy(sums, result.place, value_width * _FLOAT, grid))


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _in_bytes(meta: Meta) -> Dims:
    return tuple(stride * meta.dtype.itemsize for stride in meta.strides[:3])


def _stage_features(meta: Meta | None, count: int) -> Stage | None:
    """The steps read each position's features side by side, and in float32."""
    if meta is None:
        return None
    dtype = BOOL if meta.dtype == BOOL else FLOAT32
    is_adjacent = meta.shape[-1:] == (count,) and (count == 1 or meta.strides[-1] == 1)
    if is_adjacent and meta.dtype == dtype:
        return None
    return Stage(Meta.dense((*meta.shape[:-1], count), dtype))


def _stages(problem: Attention) -> tuple[Stage | None, ...]:
    *_, keys, width = problem.key.shape
    counts = width, width, problem.value.shape[-1], keys
    query, key, value, mask = map(_stage_features, problem[:4], counts)
    if value is None and not problem.value.is_dense_in(problem.value.order):  # for its guard
        value = Stage(Meta.dense(problem.value.shape, FLOAT32))
    return query, key, value, mask


def _by_onednn(problem: Attention) -> Solution:
    stages, result = _stages(problem), problem.result._replace(dtype=FLOAT32)
    computed = None if result == problem.result else result
    staged: list[Any] = [
        stage.copy if stage else meta for stage, meta in zip(stages, problem[:4], strict=True)
    ]
    problem = Attention._make((*staged, result, *problem[5:]))
    steps = Steps()
    for slot, meta in enumerate(problem[:5]):
        steps.slot(slot, meta)
    # NaN or infinity among the scores, and a row with no key left, raise the flag in softmax.
    steps.watch = "decides"
    # softmax flushes subnormal weights, which count beside a huge value.
    steps.guard(Place(2), problem.value, Guard(-(2.0**64), 2.0**64))
    if problem.is_causal:  # eager never reads some of the hidden values
        steps.guard(RESULT, result, Guard(-LARGEST, LARGEST))

    views = {slot: _at_least_4d(view) for slot, view in enumerate(problem.views()) if view}
    (*outer, members, heads, queries, _), keys = views[0].shape, problem.key.shape[-2]
    scores = _round_up(queries, _QUERY_STEP) * _round_up(keys, _KEY_STEP)
    if scores * _FLOAT > MOST_BYTES:
        raise Unsupported("too-large", f"{scores * _FLOAT} bytes of scores")
    most_members = max(1, _SCORES_AT_ONCE // (heads * scores))
    most_heads = heads if max(queries, keys) <= _MOST_FOR_ALL_HEADS or most_members > 1 else 1
    rounds = *map(range, outer), range(0, members, most_members), range(0, heads, most_heads)
    most_scratch = 0
    for start in itertools.product(*rounds):
        sizes = min(most_members, members - start[-2]), most_heads
        parts = {
            slot: _Part(
                Place(slot, sum(map(operator.mul, start, strides)) * dtype.itemsize),
                Meta(sizes + shape[-2:], strides[-4:], dtype),
            )
            for slot, (shape, strides, dtype) in views.items()
        }
        steps.scratch_bytes = 0  # each round takes over the memory of the one before
        _add_round(steps, problem, parts)
        most_scratch = max(most_scratch, steps.scratch_bytes)
    steps.scratch_bytes = most_scratch
    return Solution(steps, stages, computed)


def _at_least_4d(meta: Meta) -> Meta:
    missing = max(0, 4 - len(meta.shape))
    return Meta((1,) * missing + meta.shape, (0,) * missing + meta.strides, meta.dtype)


ONEDNN = Candidate("onednn", _by_onednn)
