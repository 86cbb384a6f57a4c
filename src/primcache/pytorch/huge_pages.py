"""Memory for packed weights, which are read from end to end on every call.

Huge pages spare that read most of its address translations. Eager often has them already, since
Linux maps a checkpoint file with them.
"""

from __future__ import annotations

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from primcache.pytorch import compat


def _page_bytes() -> int | None:
    try:
        return int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
    except (OSError, ValueError):
        return None


PAGE_BYTES = _page_bytes()
"""None where the system has no transparent huge pages."""


def allocate(size: int) -> Tensor:
    """Uninitialised bytes. Each huge page that they fill is asked for, so no memory is wasted."""
    if PAGE_BYTES and size >= PAGE_BYTES:
        # A refusal is left to torch's allocator, to overcome or to report in its usual words.
        with suppress(OSError):
            return _mapped(size, PAGE_BYTES)
    return compat.allocate((size,), (1,), torch.uint8)


def _mapped(size: int, page: int) -> Tensor:
    memory = mmap.mmap(-1, size + page, flags=mmap.MAP_PRIVATE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % page
    # A system that gives huge pages unasked would spend a whole one on the last few bytes.
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % page)
    return torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=start)
