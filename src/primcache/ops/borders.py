"""Pads images with their own positions, between the steps of a program."""

from __future__ import annotations

import torch.nn.functional as F

from primcache.core.errors import require
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Operand, Operator
from primcache.core.window_steps import Resample, Sampling, in_3d
from primcache.kernels import routing
from primcache.kernels.resampling import Resampling
from primcache.ops import arguments
from primcache.ops.normalization import suggested_order

MODES = {"reflect": Sampling.REFLECT, "replicate": Sampling.REPLICATE}


def _problem(
    threads: int, input: Operand, amounts: Dims, mode: str, order: Dims | None = None
) -> Resampling:
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    rank, before, after = len(amounts) // 2, amounts[-2::-2], amounts[::-2]
    require(len(source.shape) == rank + 2, "the input has no batch")
    require(min(amounts) >= 0, "an amount crops")
    sizes = tuple(map(sum, zip(source.shape[2:], before, after, strict=True)))
    order = order or suggested_order(source) or tuple(range(rank + 2))
    require(order in (tuple(range(rank + 2)), channels_last_order(rank + 2)), "no such layout")
    step = Resample(MODES[mode], source.dtype, rank, padding=in_3d(before, 0))
    return Resampling(
        source, step, Meta.dense(source.shape[:2] + sizes, source.dtype, order), threads
    )


PAD = Operator(
    name="pad",
    family="resampling",
    operands=("input",),
    attributes={"pad": "SymInt[]", "mode": "str"},
    reference=F.pad,
    problem=_problem,
    candidates=routing.of("pad"),
    gradient=None,
    takes_order=True,
)
