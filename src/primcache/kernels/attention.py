"""Scaled dot-product attention, and our kernel for it: an online softmax over blocks of keys."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import steps
from primcache.core.collector import Steps
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Solution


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


def _by_our_kernel(problem: Attention) -> Solution:
    dtype, mask_dtype = problem.result.dtype, (problem.mask or problem.result).dtype
    step = steps.Attention(dtype, mask_dtype, problem.scale, problem.is_causal)
    return Solution(Steps(step), is_sizeless=True, reads_shapes=True)


OURS = Candidate("primcache:attention", _by_our_kernel)
