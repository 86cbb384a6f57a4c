"""Group normalisation, by a kernel of our own. oneDNN 3.2 has none."""

from __future__ import annotations

import math
from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, stage_unless_matching
from primcache.core.steps import ABSENT, Place


class GroupNorm(NamedTuple):
    source: Meta
    weight: Meta | None
    bias: Meta | None
    groups: int
    epsilon: float
    result: Meta
    """Contiguous or channels-last."""
    threads: int

    @property
    def family(self) -> object:
        return self.source.shape[1], self.weight is not None, self.bias is not None


def _by_our_kernel(problem: GroupNorm) -> Solution:
    source, weight, bias, groups, epsilon, result, _ = problem
    _, channels, *sides = result.shape
    parameter = Meta.dense((channels,), (weight or bias or source).dtype)
    step = steps.GroupNorm(
        groups,
        is_channels_last=math.prod(sides) == 1 or (channels > 1 and result.strides[1] == 1),
        epsilon=epsilon,
        dtype=result.dtype,
        parameter_dtype=parameter.dtype,
        weight=Place(1) if weight else ABSENT,
        bias=Place(2) if bias else ABSENT,
    )
    stages = (stage_unless_matching(meta, parameter) if meta else None for meta in (weight, bias))
    all_stages = stage_unless_matching(source, result), *stages
    return Solution(Steps(step), all_stages, is_sizeless=True, reads_shapes=True)


OURS = Candidate("primcache:group_norm", _by_our_kernel)
