"""Group normalisation, by a kernel of our own. oneDNN 3.2 has none."""

from __future__ import annotations

import math
from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, stage_unless_matching
from primcache.core.steps import RESULT
from primcache.kernels import processor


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
    source, weight, bias, groups, epsilon, result, threads = problem
    images, channels, *sides = result.shape
    positions = math.prod(sides)
    parameter = Meta.dense((channels,), (weight or bias or source).dtype)
    plan, flat = Steps(), Meta.dense((result.numel,), result.dtype)
    step = steps.GroupNorm(
        processor.isa(),
        threads,
        images,
        channels,
        positions,
        groups,
        is_channels_last=positions == 1 or (channels > 1 and result.strides[1] == 1),
        epsilon=epsilon,
        dtype=result.dtype,
        parameter_dtype=parameter.dtype,
        source=plan.slot(0, flat),
        result=plan.slot(RESULT.slot, flat),
        weight=plan.slot(1, weight and parameter),
        bias=plan.slot(2, bias and parameter),
    )
    plan.add(step)
    stages = (stage_unless_matching(meta, parameter) if meta else None for meta in (weight, bias))
    return Solution(plan, (stage_unless_matching(source, result), *stages))


CANDIDATES = (Candidate("primcache:group_norm", _by_our_kernel),)
