"""Where a version of oneDNN, or its code for an instruction set, needs other treatment."""

from __future__ import annotations

from primcache.core import library, native
from primcache.core.dtypes import FLOAT32, LARGEST
from primcache.core.layout import Meta
from primcache.core.steps import Guard, Place, Primitive, Steps

FINITE = Guard(-LARGEST, LARGEST)
NO_NAN = Guard(flagged=True)
"""oneDNN clamps with min and max instructions, which drop a NaN but raise the invalid flag."""


def lacks_fused_multiply_add() -> bool:
    onednn = library.loaded()
    return onednn is not None and onednn.isa in ("sse41", "avx")


def guard_odd_sum(steps: Steps, place: Place, source: Meta, inner: int) -> None:
    """16-bit values are multiplied in pairs, and padding an odd count turns inf into NaN."""
    if source.dtype.itemsize == 2 and inner % 2:
        steps.guard(place, source, FINITE)


def must_activate_apart(convolution: Primitive) -> bool:
    """Whether a convolution's activation needs a kernel of its own."""
    if not convolution.algorithm.name:
        return False
    # float32 gemm applies activations in scalar code: slow, and its sigmoid of NaN is 0.
    is_gemm = native.implementation(convolution) == "x64:gemm:jit"
    return is_gemm and convolution.source.dtype == FLOAT32
