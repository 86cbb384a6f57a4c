"""Images as oneDNN's fast kernels take them: in a batch, channels-last and float32."""

from __future__ import annotations

from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Meta, channels_last_order
from primcache.core.operator import Solution, Stage, stage_unless_matching


def for_onednn(images: Meta, rank: int) -> Meta:
    """`images` have `rank` spatial dimensions, and may lack a batch."""
    shape = (1, *images.shape)[-rank - 2 :]
    return Meta.dense(shape, FLOAT32, channels_last_order(rank + 2))


def solution(
    steps: Steps, source: Meta, result: Meta, rank: int, *stages: Stage | None
) -> Solution:
    """Has torch copy whichever of the two isn't `for_onednn`. `stages` are the other operands'."""
    reads, writes = (
        Meta(given.shape, for_onednn(given, rank).strides[-len(given.shape) :], FLOAT32)
        for given in (source, result)
    )
    computed = None if writes.matches(result) else writes
    return Solution(steps, (stage_unless_matching(source, reads), *stages), computed)
