"""Copies between strided tensors: side by side into a new one, or by indices into an old one."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core.collector import Steps
from primcache.core.errors import require
from primcache.core.layout import Dims, Meta, coalesce
from primcache.core.operator import Candidate, Solution
from primcache.core.steps import RESULT, Copy, Grid, IndexedCopy, Place

_LOOPS = len(Grid().sizes)


class Concatenation(NamedTuple):
    parts: tuple[Meta | None, ...]
    dim: int
    result: Meta

    @property
    def family(self) -> int:
        return self.dim


class IndexCopy(NamedTuple):
    """The indices are the first operand, and the source is the second."""

    source: Meta
    dim: int
    result: Meta

    @property
    def family(self) -> int:
        return self.dim


def _copy(source: Meta, origin: Place, strides: Dims, destination: Place) -> Copy:
    itemsize, order = source.dtype.itemsize, range(len(source.shape))
    loops = [*zip(*coalesce(source.shape, order, source.strides, strides), strict=True)]
    adjacent = loops.pop()[0] if loops[-1][1:] == (1, 1) else 1
    require(len(loops) <= _LOOPS, "too many dimensions can't be merged")
    sizes, *steps = zip(*[(1, 0, 0)] * (_LOOPS - len(loops)), *loops, strict=True)
    grid = Grid(sizes, *(tuple(step * itemsize for step in each) for each in steps))
    return Copy(origin, destination, adjacent * itemsize, grid)


def _concatenate(problem: Concatenation) -> Solution:
    parts, dim, result = problem
    plan, place = Steps(), RESULT
    for slot, part in enumerate(parts):
        if part:
            plan.add(_copy(part, Place(slot), result.strides, place))
            place = place.after(part.shape[dim] * result.strides[dim] * result.dtype.itemsize)
    return Solution(plan)


def _copy_by_indices(problem: IndexCopy) -> Solution:
    source, dim, result = problem
    one = source._replace(shape=(*source.shape[:dim], 1, *source.shape[dim + 1 :]))
    copy = _copy(one, Place(1), result.strides, RESULT)
    steps = (meta.strides[dim] * meta.dtype.itemsize for meta in (source, result))
    return Solution(
        Steps(IndexedCopy(copy, Place(0), source.shape[dim], result.shape[dim], *steps))
    )


CONCATENATE = Candidate("primcache:copy", _concatenate)
COPY_BY_INDICES = Candidate("primcache:copy", _copy_by_indices)
