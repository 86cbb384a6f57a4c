"""Copies between strided tensors: side by side into a new one, or by indices into an old one."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.errors import require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution


class Concatenation(NamedTuple):
    parts: tuple[Meta, ...]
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


def _solve(step: steps.Step, result: Meta) -> Solution:
    require(len(result.shape) <= MOST_LOOPS, "too many dimensions")
    return Solution(Steps(step), is_sizeless=True, reads_shapes=True, writes_any_strides=True)


def _concatenate(problem: Concatenation) -> Solution:
    return _solve(steps.Concatenate(problem.dim, problem.result.dtype.itemsize), problem.result)


def _copy_by_indices(problem: IndexCopy) -> Solution:
    return _solve(steps.IndexCopy(problem.dim, problem.result.dtype.itemsize), problem.result)


CONCATENATE = Candidate("primcache:copy", _concatenate)
COPY_BY_INDICES = Candidate("primcache:copy", _copy_by_indices)
