"""Pooling and interpolation, which both make each position from a few of the source's."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import LARGEST
from primcache.core.errors import require
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution
from primcache.core.primitive import SERIAL_ELEMENTS, Algorithm, Primitive, threads_for
from primcache.core.steps import RESULT, Onednn
from primcache.core.window_steps import Resample, Sampling
from primcache.kernels import images, quirks

_GUARDS = {
    # oneDNN drops a NaN, and starts each maximum from the lowest finite number.
    Sampling.MAXIMUM: Guard(low=-LARGEST),
    # It gives a share of 0 to other neighbours than torch does.
    Sampling.LINEAR: quirks.FINITE,
}
_MOST_EXACT_POSITIONS = 2**20
"""Up to here, float32 holds a position and its fraction well enough for all roundings to agree."""


class Resampling(NamedTuple):
    source: Meta
    step: Resample
    result: Meta
    """Dense, with its channels first or last."""
    threads: int

    @property
    def family(self) -> int:
        return self.source.shape[-self.step.rank - 1]


def _by_our_kernel(problem: Resampling) -> Solution:
    return Solution(
        Steps(problem.step), is_sizeless=True, reads_shapes=True, writes_any_strides=True
    )


def _pooling(step: Resample, asked: Primitive, sizes: list[Dims]) -> Primitive:
    window, strides, dilations, before = (
        values[-step.rank :] for values in (step.window, step.strides, step.dilations, step.padding)
    )
    if step.sampling == Sampling.ADAPTIVE_AVERAGE:
        require(all(old % new == 0 for old, new in sizes), "oneDNN has no windows of mixed sizes")
        window = strides = tuple(old // new for old, new in sizes)
    parts = zip(sizes, window, strides, dilations, before, strict=True)
    after = tuple(
        max((new - 1) * stride + (taps - 1) * gap + 1 - old - pad, pad)
        for (old, new), taps, stride, gap, pad in parts
    )
    require(max(dilations) == 1 and not step.divisor, "oneDNN has no fast kernel with this option")
    name = "pooling_max" if step.sampling == Sampling.MAXIMUM else "pooling_avg_exclude_padding"
    if step.counts_padding and any(before):
        require(after == before, "oneDNN would count what ceil_mode adds")
        name = "pooling_avg_include_padding"
    return asked._replace(
        kind="pooling",
        algorithm=Algorithm(name),
        window=window,
        strides=strides,
        dilations=dilations,
        pad_before=before,
        pad_after=after,
    )


def _interpolation(step: Resample, asked: Primitive, sizes: list[Dims]) -> Primitive:
    """oneDNN goes by the centres of positions, and by the ratio of the sizes."""
    is_linear = step.sampling == Sampling.LINEAR
    for (old, new), ratio in zip(sizes, step.ratios[-step.rank :], strict=True):
        factor, rest = divmod(new, old)
        is_whole = not rest and ratio in (0, 1 / factor) and new < _MOST_EXACT_POSITIONS
        # Only a power of two has an exact ratio, and so the same shares by any rounding.
        is_exact = factor & (factor - 1) == 0
        agrees = is_whole and (is_exact or step.sampling == Sampling.NEAREST_EXACT)
        require(agrees and not step.aligns_corners, "oneDNN would sample other positions")
    return asked._replace(algorithm=Algorithm(f"resampling_{'linear' if is_linear else 'nearest'}"))


def _by_onednn(problem: Resampling) -> Solution:
    step = problem.step
    source, result = (
        images.for_onednn(each, step.rank) for each in (problem.source, problem.result)
    )
    threads = threads_for(max(source.numel, result.numel), problem.threads, SERIAL_ELEMENTS)
    sizes: list[Dims] = list(zip(source.shape[2:], result.shape[2:], strict=True))
    describe = _pooling if step.sampling < Sampling.NEAREST else _interpolation
    kernel = describe(step, Primitive("resampling", threads, source, result), sizes)
    steps = Steps()
    place = steps.slot(0, source)
    steps.add(Onednn(kernel, place, steps.slot(RESULT.slot, result)))
    steps.guard(place, source, _GUARDS.get(step.sampling))
    return images.solution(steps, problem.source, problem.result, step.rank)


OURS = Candidate("primcache:resample", _by_our_kernel)
ONEDNN = Candidate("onednn", _by_onednn)
