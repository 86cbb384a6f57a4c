"""An inference batch norm and PReLU, which map each element by its channel's parameters."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import window_steps
from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import FLOAT32, LARGEST, SMALLEST_NORMAL, DType
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Solution, Stage, stage_unless_matching
from primcache.core.primitive import SERIAL_ELEMENTS, Primitive, threads_for
from primcache.core.steps import ABSENT, RESULT, Onednn, Place
from primcache.kernels import quirks


class PerChannel(NamedTuple):
    source: Meta
    weight: Meta | None
    bias: Meta | None
    statistics: Meta | None
    """The means, then the variances. Without them, it is a PReLU."""
    epsilon: float
    folds_mean: bool
    """Whether eager folds the mean into the bias."""
    result: Meta
    threads: int

    @property
    def parameters(self) -> tuple[Meta | None, ...]:
        return (self.weight, self.bias, self.statistics) if self.statistics else (self.weight,)

    @property
    def family(self) -> object:
        return [meta and meta.shape for meta in self.parameters]


def _stages(problem: PerChannel, dtype: DType) -> list[Stage | None]:
    return [
        stage_unless_matching(meta, Meta.dense(meta.shape, dtype)) if meta else None
        for meta in problem.parameters
    ]


def _by_our_kernel(problem: PerChannel) -> Solution:
    source, weight, bias, statistics, epsilon, folds_mean, result, _ = problem
    dtype = (statistics or source).dtype
    places = (
        Place(slot) if meta else ABSENT for slot, meta in ((3, statistics), (1, weight), (2, bias))
    )
    step = window_steps.PerChannel._make((result.dtype, dtype, *places, epsilon, folds_mean))
    is_copied = len(result.shape) in range(2, 6)  # by the step itself
    stages = None if is_copied else stage_unless_matching(source, result), *_stages(problem, dtype)
    return Solution(Steps(step), stages, overwrites=(0,), is_sizeless=True, reads_shapes=True)


def _by_onednn(problem: PerChannel) -> Solution:
    statistics, wide = problem.statistics, problem.result._replace(dtype=FLOAT32)
    has_channels = statistics or (problem.weight and problem.weight.numel > 1)
    channels = wide.shape[1] if has_channels else 1
    run = wide.strides[1] if channels > 1 else wide.numel
    sizes = (wide.numel // channels // run, channels, run)[: 3 if run > 1 else 2]
    data = Meta.dense(sizes, FLOAT32)
    row = Meta.dense((channels,) if statistics else (1, channels, 1)[: len(sizes)], FLOAT32)
    kernel = Primitive(
        "batch_norm" if statistics else "prelu",
        threads_for(data.numel, problem.threads, SERIAL_ELEMENTS),
        data,
        data,
        problem.weight and row,
        problem.bias and row,
        epsilon=problem.epsilon,
        reads_moments=statistics is not None,
    )
    steps = Steps()
    source, result = steps.slot(0, data), steps.slot(RESULT.slot, data)
    weight, bias = steps.slot(1, kernel.weights), steps.slot(2, kernel.bias)
    moments = steps.slot(3, statistics and Meta.dense(statistics.shape, FLOAT32))
    steps.add(Onednn(kernel, source, result, weight, bias, moments=moments))
    # oneDNN orders a norm's terms in its own way, and a PReLU's clamps drop a NaN.
    steps.guard(moments if statistics else source, row if statistics else data, quirks.FINITE)
    steps.guard(weight, row, quirks.FINITE if problem.weight else None)
    if statistics:
        least = 0.0 if problem.epsilon >= SMALLEST_NORMAL else SMALLEST_NORMAL
        steps.guard(moments.after(row.span), row, Guard(least, LARGEST))
    stages = stage_unless_matching(problem.source, wide), *_stages(problem, FLOAT32)
    return Solution(steps, stages, None if wide == problem.result else wide)


OURS = Candidate("primcache:per_channel", _by_our_kernel)
ONEDNN = Candidate("onednn", _by_onednn)
