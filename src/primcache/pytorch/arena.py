"""Memory for the intermediate results of a run."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from primcache.pytorch.compat import allocate

KEPT_BYTES = 32 << 20
"""The largest arena that a thread keeps for its next run."""

_ALIGNMENT = 64
_local = threading.local()


class Lifetime(NamedTuple):
    size: int
    first: int
    last: int
    """The calls that write the block, and that read it last."""


def lay_out(blocks: Sequence[Lifetime]) -> tuple[list[int], int]:
    """An offset for each block, such that none overlaps another that is alive, and the total."""
    offsets, total = [], 0
    alive: list[tuple[int, int, int]] = []
    for size, first, last in blocks:
        alive = sorted(block for block in alive if block[2] >= first)
        offset = 0
        for begin, end, _ in alive:
            if offset + size <= begin:
                break
            offset = -(-end // _ALIGNMENT) * _ALIGNMENT
        alive.append((offset, offset + size, last))
        offsets.append(offset)
        total = max(total, offset + size)
    return offsets, total


@contextmanager
def borrow(size: int) -> Iterator[Tensor]:
    """At least this many bytes. Memory that has been used before costs no page faults."""
    kept = vars(_local).pop("memory", None)
    memory = (
        kept if kept is not None and len(kept) >= size else allocate((size,), (1,), torch.uint8)
    )
    yield memory
    # Under `finally`, this could run in the generator's finaliser, where an interrupt is lost.
    _local.memory = memory if len(memory) <= KEPT_BYTES else kept
