"""RMS normalisation, by a sizeless kernel of our own. oneDNN 3.2 has none."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.errors import require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution, stage_unless_matching
from primcache.core.steps import RESULT, Typed
from primcache.kernels.normalization import rows_stage


class RmsNorm(NamedTuple):
    source: Meta
    weight: Meta | None
    shape: Dims
    """The last dimensions, over which it normalises."""
    epsilon: float
    style: str
    result: Meta
    threads: int

    @property
    def family(self) -> bool:
        return self.weight is not None


def _by_our_kernel(problem: RmsNorm) -> Solution:
    require(len(problem.result.shape) <= MOST_LOOPS, "too many dimensions")
    source, weight, shape, epsilon, style, result, _ = problem
    axis = len(source.shape) - len(shape)
    stages = [rows_stage(source, shape), None]
    weight_dtype = source.dtype if weight and weight.dtype == source.dtype else FLOAT32
    if weight:
        stages[1] = stage_unless_matching(weight, Meta.dense(shape, weight_dtype))
    step = steps.RmsNorm(
        Typed(0, source.dtype),
        Typed(1, weight_dtype) if weight else Typed(),
        Typed(RESULT.slot, result.dtype),
        epsilon,
        rounds_before_weight=style == "llama",
        adds_one_to_weight=style == "gemma",
    )
    written = Meta.dense(result.shape, result.dtype)
    return Solution(
        Steps(step),
        tuple(stages),
        computed=None if written.matches(result) else written,
        is_sizeless=True,
        axis=axis,
        fixed_dims=len(shape),
    )


OURS = Candidate("primcache:rms_norm", _by_our_kernel)
