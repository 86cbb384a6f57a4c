"""Scaled dot-product attention, and our kernel for it: an online softmax over blocks of keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.errors import require
from primcache.core.layout import Dims, Meta, coalesce
from primcache.core.operator import Candidate, Solution
from primcache.kernels import processor

_OUTER_DIMS = 4
"""Of each tensor in the step."""


class Attention(NamedTuple):
    query: Meta
    key: Meta
    value: Meta
    mask: Meta | None
    result: Meta
    """All end in positions by features; the mask's features are the keys."""
    group: int
    """How many heads of the query, in a row, share a head of the keys or of the values."""
    scale: float
    is_causal: bool
    threads: int

    @property
    def family(self) -> Dims:
        return self.query.shape[-3:-2] + self.query.shape[-1:]

    def views(self) -> list[Meta | None]:
        """The five tensors, broadcast to the same outer dimensions. Any group is the last one."""
        outer, group = self.result.shape[:-2], self.group
        split = outer if group == 1 else (*outer[:-1], outer[-1] // group, group)

        def view(meta: Meta, matrix: Dims) -> Meta:
            strides = meta.strides_in(outer + matrix)
            if group > 1:
                own = strides[-3]
                is_shared = meta.shape[-3:-2] == split[-2:-1] != (1,)
                pair = (meta.strides[-3], 0) if is_shared else (own * group, own)
                strides = strides[:-3] + pair + strides[-2:]
            return Meta(split + matrix, strides, meta.dtype)

        query, key, value, mask, result = self[:5]
        return [
            *(view(meta, meta.shape[-2:]) for meta in (query, key, value)),
            mask and view(mask, (query.shape[-2], key.shape[-2])),
            view(result, result.shape[-2:]),
        ]


def declare_slots(plan: Steps, metas: Sequence[Meta | None]) -> None:
    for slot, meta in enumerate(metas):
        plan.slot(slot, meta)


def _by_our_kernel(problem: Attention) -> Solution:
    views = problem.views()
    present = [view for view in views if view]
    outer = present[0].shape[:-2]
    sizes, *strides = coalesce(outer, range(len(outer)), *(view.strides for view in present))
    missing = _OUTER_DIMS - len(sizes)
    require(missing >= 0, "the operands have too many outer dimensions that can't be merged")
    merged = (
        Meta((1,) * missing + sizes + shape[-2:], (0,) * missing + own + given[-2:], dtype)
        for (shape, given, dtype), own in zip(present, strides, strict=True)
    )
    query, key, value, *mask, result = merged
    step = steps.Attention(
        processor.isa(),
        problem.threads,
        query,
        key,
        value,
        mask[0] if mask else None,
        result,
        problem.scale,
        problem.is_causal,
    )
    plan = Steps(step)
    declare_slots(plan, problem[:5])
    return Solution(plan)


OUR_KERNEL = Candidate("primcache:attention", _by_our_kernel)
