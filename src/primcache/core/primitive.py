"""The description of one of oneDNN's kernels, which mirrors ``pc_primitive``."""

from __future__ import annotations

from typing import Literal, NamedTuple

from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Dims, Meta

MOST_BYTES = 2**31 - 1
"""In one tensor: some of oneDNN's kernels keep byte offsets in 32 bits."""

SERIAL_ELEMENTS = 8192
SERIAL_MULTIPLICATIONS = 2**16
"""Less work than this takes less time than waking the other threads."""

RUN_TIME = -1
"""A size or stride that a kernel learns only when it runs."""

Kind = Literal[
    "eltwise",
    "binary",
    "softmax",
    "layer_norm",
    "matmul",
    "inner_product",
    "convolution",
    "deconvolution",
    "pooling",
    "resampling",
    "batch_norm",
    "prelu",
    "reorder",
]


def threads_for(work: int, threads: int, serial_below: int) -> int:
    return 1 if work < serial_below else threads


class Algorithm(NamedTuple):
    name: str = ""
    alpha: float = 0.0
    beta: float = 0.0


LAID_OUT = Meta((), (), FLOAT32)


class Primitive(NamedTuple):
    """Everything that determines one of oneDNN's kernels."""

    kind: Kind
    threads: int
    source: Meta
    result: Meta
    """A reorder has `layout_of` in the place of either that is `LAID_OUT`."""
    weights: Meta | None = None
    bias: Meta | None = None
    residual: Meta | None = None
    algorithm: Algorithm = Algorithm()
    scale: float = 1.0
    epsilon: float = 0.0
    reads_moments: bool = False
    window: Dims = ()
    strides: Dims = ()
    dilations: Dims = ()
    pad_before: Dims = ()
    pad_after: Dims = ()
    choose_layout: bool = False
    layout_of: Primitive | None = None
    skip: int = 0
