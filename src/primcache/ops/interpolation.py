"""interpolate."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from primcache.core.errors import Unsupported, require
from primcache.core.layout import Meta, channels_last_order
from primcache.core.operator import Operand, Operator
from primcache.core.window_steps import Resample, Sampling
from primcache.kernels import routing
from primcache.kernels.resampling import Resampling
from primcache.ops import arguments, pooling
from primcache.ops.normalization import suggested_order
from primcache.ops.recomputation import by_recomputation
from primcache.pytorch.arrays import Kind
from primcache.pytorch.dispatch import call

_NEAREST = {"nearest": Sampling.NEAREST, "nearest-exact": Sampling.NEAREST_EXACT}
_LINEAR = ("linear", "bilinear", "trilinear")
_TORCH_FUSES = (
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() != "DEFAULT"
)
"""Whether torch's loops round a product and a sum once, which can move a position."""


def modes_of(rank: int) -> tuple[str, ...]:
    """Those that have a kernel, in so many spatial dimensions."""
    return *_NEAREST, "area", _LINEAR[rank - 1]


def _problem(threads: int, input: Operand, *attributes: Any) -> Resampling:
    sizes, factors, mode, align_corners, recomputes, antialias = attributes
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    rank = len(source.shape) - 2
    require(rank in (1, 2, 3), "the input has the wrong rank")
    require(mode in modes_of(rank), f"no kernel has the mode {mode!r}")
    require(not antialias, "no kernel antialiases")
    require(mode in _LINEAR or align_corners is None, "this mode has no corners to align")
    has_one = factors is not None if sizes is None else factors is None and not recomputes
    require(has_one and len(sizes or factors or ()) == rank, "the sizes don't suit the input")
    if not source.numel:
        raise Unsupported("empty")
    ratios: tuple[float, ...] = (0.0,) * 3
    if factors:
        require(all(0 < factor < 2**31 for factor in factors), "a factor is out of range")
        sizes = tuple(int(a * b) for a, b in zip(source.shape[2:], factors, strict=True))
        if not (recomputes or align_corners):
            ratios = (*ratios, *(1 / factor for factor in factors))[-3:]
    require(min(sizes) > 0, "a size is out of range")
    if mode == "area":
        return pooling.adaptive_average(rank, threads, source, sizes)
    is_last = rank > 1 and source.is_dense_in(channels_last_order(rank + 2))
    step = Resample(
        _NEAREST.get(mode, Sampling.LINEAR),
        source.dtype,
        rank,
        ratios=ratios,
        aligns_corners=bool(align_corners),
        is_channels_last=is_last,
        fuses=_TORCH_FUSES,
    )
    result = Meta.dense(source.shape[:2] + sizes, source.dtype, suggested_order(source))
    return Resampling(source, step, result, threads)


INTERPOLATE = Operator(
    name="interpolate",
    family="resampling",
    operands=("input",),
    attributes={
        "size": "SymInt[]?",
        "scale_factor": "float[]?",
        "mode": "str",
        "align_corners": "bool?",
        "recompute_scale_factor": "bool?",
        "antialias": "bool",
    },
    reference=F.interpolate,
    problem=_problem,
    candidates=routing.of("pooling and interpolate"),
    gradient=by_recomputation(F.interpolate, reads=()),
)
OPERATORS = (INTERPOLATE,)


def attributes_of(
    rank: int,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> tuple[Any, ...]:
    """The operator's attributes, for torch's arguments and the count of spatial dimensions."""

    def spread(value: Any) -> Sequence[Any]:
        return value if isinstance(value, (tuple, list)) else (value,) * rank

    if size is not None:
        size = arguments.integers("size", spread(size))
    if scale_factor is not None:
        numbers = [arguments.scalar("scale_factor", each) for each in spread(scale_factor)]
        if not recompute_scale_factor and mode != "area" and torch.Tensor in map(type, numbers):
            raise TypeError("scale_factor must be a number, got Tensor")
        scale_factor = tuple([float(each) for each in numbers])
    if align_corners is not None:
        align_corners = arguments.flag("align_corners", align_corners)
    return size, scale_factor, mode, align_corners, bool(recompute_scale_factor), bool(antialias)


def interpolate(
    input: Kind,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Kind:
    """``torch.nn.functional.interpolate``."""
    rank = len(arguments.shape_of("interpolate", input)) - 2
    options = mode, align_corners, recompute_scale_factor, antialias
    source = pooling.autocast_volume(input) if rank == 3 and mode == "area" else input
    return call(INTERPOLATE, (source,), attributes_of(rank, size, scale_factor, *options))
