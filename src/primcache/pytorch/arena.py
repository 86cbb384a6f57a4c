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
    """The calls that write the tensor, and that read it last."""


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def assign_blocks(tensors: Sequence[Lifetime]) -> list[int]:
    """A block for each tensor, which no other has while it is alive. They come as they are written.

    The choice is safe at any sizes, and these only guide it.
    """
    sizes: list[int] = []
    last_reads: list[int] = []
    chosen = []
    for size, first, last in tensors:
        free = [block for block, read in enumerate(last_reads) if read < first]
        fits = [(sizes[block] < size, abs(sizes[block] - size), block) for block in free]
        block = min(fits)[-1] if fits else len(sizes)
        if block == len(sizes):
            sizes.append(0)
            last_reads.append(0)
        sizes[block], last_reads[block] = max(sizes[block], size), last
        chosen.append(block)
    return chosen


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
