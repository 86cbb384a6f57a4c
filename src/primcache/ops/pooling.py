"""Max pooling, so that a compiled model need not leave a chain of convolutions for it.

It has no public function and no gradient.
"""

from __future__ import annotations

import torch.nn.functional as F

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Operand, Operator
from primcache.kernels import routing
from primcache.kernels.pooling import MaxPool
from primcache.ops import arguments
from primcache.pytorch import compat
from primcache.pytorch.tensors import empty


def _problem(threads: int, input: Operand, window: Dims, stride: Dims, padding: Dims) -> MaxPool:
    source = arguments.tensor(input)
    if source.dtype != FLOAT32:
        raise Unsupported("dtype", "max pooling runs in float32 alone")
    require(len(source.shape) == 4, "the input is no batch of images")
    parts = zip(source.shape[2:], window, stride, padding, strict=True)
    sizes = tuple((size + 2 * pad - reach) // step + 1 for size, reach, step, pad in parts)
    require(min(sizes) > 0, "the window is larger than the input")
    order = channels_last_order(4) if compat.looks_channels_last(empty(source)) else None
    result = Meta.dense(source.shape[:2] + sizes, source.dtype, order)
    return MaxPool(source, window, stride, padding, result, threads)


MAX_POOL = Operator(
    name="max_pool2d",
    family="dense",
    operands=("input",),
    attributes={"kernel_size": "SymInt[]", "stride": "SymInt[]", "padding": "SymInt[]"},
    reference=F.max_pool2d,
    problem=_problem,
    candidates=routing.of("max_pool2d"),
    gradient=None,
)
OPERATORS = (MAX_POOL,)
