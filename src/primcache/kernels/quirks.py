"""Where a version of oneDNN, or its code for an instruction set, needs other treatment."""

from __future__ import annotations

from primcache.core import library, native
from primcache.core.collector import Guard, Steps
from primcache.core.dtypes import FLOAT32, LARGEST
from primcache.core.layout import Meta
from primcache.core.primitive import Algorithm, Primitive
from primcache.core.steps import Place

FINITE = Guard(-LARGEST, LARGEST)
NO_NAN = Guard(flagged=True)
"""oneDNN clamps with min and max instructions, which drop a NaN but raise the invalid flag."""

_MOST_KEPT_WIDTHS = 2048
"""A filter has other brgconv code for each width of its result, about 10 KB of it."""


def lacks_fused_multiply_add() -> bool:
    row = Meta.dense((64,), FLOAT32)
    probe = Primitive("eltwise", 1, row, row, algorithm=Algorithm("eltwise_exp"))
    return native.implementation(probe).endswith((":sse41", ":avx"))


def guard_odd_sum(steps: Steps, place: Place, source: Meta, inner: int) -> None:
    """16-bit values are multiplied in pairs, and padding an odd count turns inf into NaN."""
    if source.dtype.itemsize == 2 and inner % 2:
        steps.guard(place, source, FINITE)


def _keeps_brgconv_code() -> bool:
    onednn = library.loaded()
    return onednn is not None and onednn.version.startswith(("3.2.", "3.3."))


def _is_kept_for_ever(convolution: Primitive) -> bool:
    """oneDNN 3.2 and 3.3 never free a brgconv kernel's code, but share code of the same bytes.

    Code that holds an address of its own is never the same, so each build of it leaks. The
    products' kernels come from the same generator, but are freed.
    """
    return _keeps_brgconv_code() and native.implementation(convolution).startswith("brgconv")


def _leaks_without_activation(convolution: Primitive) -> bool:
    if not _is_kept_for_ever(convolution):
        return False
    weights, result = convolution.weights, convolution.result
    name = native.implementation(convolution)
    assert weights is not None
    # AMX's code holds the addresses of its loops, and AVX2's that of a last vector's mask.
    has_mask = "avx2" in name and weights.shape[-len(result.shape)] % 8 != 0
    return "amx" in name or has_mask or result.shape[-1] > _MOST_KEPT_WIDTHS


def past_leaks(convolution: Primitive) -> Primitive:
    """The convolution, by the first implementation that can be built without a leak."""
    while _leaks_without_activation(convolution):
        convolution = convolution._replace(skip=convolution.skip + 1)
    return convolution


def must_activate_apart(convolution: Primitive) -> bool:
    """Whether a convolution's activation needs a kernel of its own."""
    if not convolution.algorithm.name:
        return False
    if _is_kept_for_ever(convolution):  # an activation's code holds the address of its constants
        return True
    # float32 gemm applies activations in scalar code: slow, and its sigmoid of NaN is 0.
    is_gemm = native.implementation(convolution) == "x64:gemm:jit"
    return is_gemm and convolution.source.dtype == FLOAT32


def past_brgemm(transposed: Primitive) -> Primitive:
    """A transposed convolution, by the first implementation whose code is sure to be freed."""
    while _keeps_brgconv_code() and native.implementation(transposed).startswith("brg"):
        transposed = transposed._replace(skip=transposed.skip + 1)
    return transposed
