"""Which build of our own kernels runs, and on how many threads a small problem does."""

from __future__ import annotations

from primcache.core import native, settings
from primcache.core.settings import ISAS, Isa

SERIAL_ELEMENTS = 8192
SERIAL_MULTIPLICATIONS = 2**16
"""Less work than this takes less time than waking the other threads."""


def threads_for(work: int, threads: int, serial_below: int) -> int:
    return 1 if work < serial_below else threads


def isa(proven: Isa = "avx2") -> int:
    """The highest instruction set that the processor has and ``max_isa`` allows.

    Unless that setting names one, a kernel goes no higher than `proven`: the highest for which its
    tests have been run on a real processor.
    """
    return min(ISAS.index(settings.process.max_isa or proven), native.PROCESSOR_ISA)


def multiplies_models() -> bool:
    """Whether a model's float32 products are ours to compute, and not oneDNN's.

    Ours win where both have vectors of one width. Naming ``max_isa`` asks for them anywhere.
    """
    return settings.process.max_isa is not None or ISAS[native.PROCESSOR_ISA] == "avx2"
