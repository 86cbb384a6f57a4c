"""The rotary embedding, by a kernel of our own."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution

RANK = MOST_LOOPS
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
    step = steps.Rotary(problem.result.dtype)
    return Solution(Steps(step), is_sizeless=True, reads_shapes=True)


OURS = Candidate("primcache:rotary", _by_our_kernel)
