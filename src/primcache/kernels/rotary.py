"""The rotary embedding, by a kernel of our own."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution
from primcache.kernels import processor

RANK = 4
"""The highest that the kernel takes."""


class Rotary(NamedTuple):
    source: Meta
    cos: Meta
    sin: Meta
    result: Meta
    threads: int

    @property
    def family(self) -> Dims:
        return self.source.shape[-1], self.cos.shape[-1]


def _by_our_kernel(problem: Rotary) -> Solution:
    rows = (1,) * (RANK - len(problem.result.shape)) + problem.result.shape[:-1]

    def broadcast(meta: Meta) -> Meta:
        shape = *rows, meta.shape[-1]
        return Meta(shape, meta.strides_in(shape), meta.dtype)

    step = steps.Rotary(processor.isa(), problem.threads, *map(broadcast, problem[:4]))
    return Solution(Steps(step))


CANDIDATES = (Candidate("primcache:rotary", _by_our_kernel),)
