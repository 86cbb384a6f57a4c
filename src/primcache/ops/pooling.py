"""Max, average and adaptive average pooling, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NoReturn, Protocol, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Operand, Operator
from primcache.core.window_steps import Resample, Sampling, in_3d
from primcache.kernels import routing
from primcache.kernels.resampling import Resampling
from primcache.ops import arguments
from primcache.ops.arguments import each, flag, integer, integers
from primcache.ops.normalization import suggested_order
from primcache.ops.recomputation import by_recomputation
from primcache.pytorch.arrays import Kind
from primcache.pytorch.compat import is_any_autocast_enabled
from primcache.pytorch.dispatch import call
from primcache.pytorch.fallback import needs_gradient

Sizes = int | Sequence[int]


def _images(input: Operand, rank: int) -> Meta:
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    if not arguments.batched(source, rank).numel:
        raise Unsupported("empty")
    return source


def _result(source: Meta, sizes: Dims, sampling: Sampling) -> Meta:
    """Which of torch's kernels keep their channels last differs from one to the next."""
    rank, (shape, _, dtype) = len(sizes), source
    batch, is_maximum = arguments.batched(source, rank), sampling == Sampling.MAXIMUM
    last = channels_last_order(rank + 2)
    if batch is not source:
        is_contiguous = source.is_dense_in(range(rank + 1))
        is_last = is_maximum and rank == 3 and batch.is_dense_in(last) and not is_contiguous
    elif rank == (1 if is_maximum else 3):
        is_last = False
    else:
        is_last = suggested_order(arguments.as_pictures(source)) is not None
    result = Meta.dense(batch.shape[:2] + sizes, dtype, last if is_last else None)
    return Meta(result.shape[-len(shape) :], result.strides[-len(shape) :], dtype)


def _windowed(
    threads: int, source: Meta, step: Resample, geometry: Sequence[Dims], ceil_mode: bool
) -> Resampling:
    """`geometry` is the window, stride, dilation and padding, as torch takes them."""
    window, stride, dilation, padding = (each(step.rank, values) for values in geometry)
    parts = window, stride or window, dilation, padding
    require({*map(len, parts)} == {step.rank}, "a parameter has the wrong length")
    sizes = []
    for size, taps, hop, gap, pad in zip(source.shape[-step.rank :], *parts, strict=True):
        is_valid = min(taps, hop, gap) > 0 and 0 <= pad <= taps // 2
        require(is_valid and max(taps * gap, hop) < 2**30, "a parameter is out of range")
        steps = (size + 2 * pad - (taps - 1) * gap - 1 + (hop - 1) * ceil_mode) // hop
        # No window starts in the padding at the end.
        sizes.append(steps + (not ceil_mode or steps * hop < size + pad))
    require(min(sizes) > 0, "the window is larger than the input")
    step = step._replace(
        window=in_3d(window),
        strides=in_3d(stride or window),
        dilations=in_3d(dilation),
        padding=in_3d(padding, 0),
    )
    return Resampling(source, step, _result(source, tuple(sizes), step.sampling), threads)


def _maximum(rank: int, threads: int, input: Operand, *attributes: Any) -> Resampling:
    window, stride, padding, dilation, ceil_mode = attributes
    source = _images(input, rank)
    step = Resample(Sampling.MAXIMUM, source.dtype, rank)
    return _windowed(threads, source, step, (window, stride, dilation, padding), ceil_mode)


def _average(rank: int, threads: int, input: Operand, *attributes: Any) -> Resampling:
    window, stride, padding, ceil_mode, counts_padding, divisor = attributes
    source = _images(input, rank)
    require(divisor != 0 and (rank > 1 or divisor is None), "torch doesn't take this divisor")
    if rank == 3:
        if source.dtype != FLOAT32:
            raise Unsupported("dtype", f"torch has no avg_pool3d in {source.dtype}")
        pairs = zip(source.shape[-3:], each(3, window), strict=False)
        require(all(size >= taps for size, taps in pairs), "the window is larger than the input")
    step = Resample(Sampling.AVERAGE, source.dtype, rank, counts_padding=counts_padding)
    step = step._replace(divisor=float(divisor or 0))
    return _windowed(threads, source, step, (window, stride, (1,), padding), ceil_mode)


def adaptive_average(rank: int, threads: int, input: Operand, sizes: Dims) -> Resampling:
    source = _images(input, rank)
    require(len(sizes) == rank and min(sizes) >= 0, "the sizes don't suit the input")
    step = Resample(Sampling.ADAPTIVE_AVERAGE, source.dtype, rank)
    return Resampling(source, step, _result(source, sizes, step.sampling), threads)


def _max_reference(rank: int, input: Tensor, *attributes: Any) -> Tensor:
    result: Tensor = getattr(F, f"max_pool{rank}d")(input, *attributes)
    # As without gradients. A tracer's tensors would otherwise get another layout than real ones.
    return result.contiguous() if rank == 1 else result


def _average_reference(rank: int, input: Tensor, *attributes: Any) -> Tensor:
    given = attributes[:-1] if attributes[-1] is None else attributes
    return getattr(F, f"avg_pool{rank}d")(input, *given)


def _adaptive_reference(rank: int, input: Tensor, sizes: Dims) -> Tensor:
    return getattr(F, f"adaptive_avg_pool{rank}d")(input, sizes)


def _operators(
    name: str,
    attributes: Mapping[str, str],
    reference: Callable[..., Tensor],
    problem: Callable[..., Resampling],
) -> tuple[Operator, ...]:
    """One for each rank."""
    return tuple(
        Operator(
            name=f"{name}{rank}d",
            family="resampling",
            operands=("input",),
            attributes=attributes,
            reference=partial(reference, rank),
            problem=partial(problem, rank),
            candidates=routing.of("pooling and interpolate"),
            gradient=by_recomputation(partial(reference, rank), reads=((0,),)),
        )
        for rank in (1, 2, 3)
    )


_WINDOW = dict.fromkeys(("kernel_size", "stride", "padding"), "SymInt[]")
_COUNTS = {"ceil_mode": "bool", "count_include_pad": "bool", "divisor_override": "int?"}
MAX_POOLS = _operators(
    "max_pool", {**_WINDOW, "dilation": "SymInt[]", "ceil_mode": "bool"}, _max_reference, _maximum
)
AVG_POOLS = _operators("avg_pool", _WINDOW | _COUNTS, _average_reference, _average)
ADAPTIVE_AVG_POOLS = _operators(
    "adaptive_avg_pool", {"output_size": "SymInt[]"}, _adaptive_reference, adaptive_average
)
OPERATORS = *MAX_POOLS, *AVG_POOLS, *ADAPTIVE_AVG_POOLS
OF_VOLUMES = OPERATORS[2::3]
"""Autocast runs these in float32."""


def autocast_volume(input: Any) -> Any:
    is_cast = is_any_autocast_enabled() and torch.is_autocast_enabled("cpu")
    if is_cast and isinstance(input, Tensor) and input.dtype in (torch.bfloat16, torch.float16):
        return input.float() if input.device.type == "cpu" else input
    return input


def window_of(kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> tuple[Dims, ...]:
    """The first three attributes, for torch's arguments."""
    window = integers("kernel_size", kernel_size)
    hops = () if stride is None else integers("stride", stride)
    return window, hops or window, integers("padding", padding)


def sizes_of(rank: int, input: Any, output_size: Any) -> Dims:
    """None stands for the input's own size."""
    if rank > 1 and getattr(output_size, "ndim", 0) == 1:  # torch then goes through any array
        output_size = [*output_size]
    if not isinstance(output_size, (tuple, list)):
        return (integer("output_size", output_size),) * rank
    if rank > 1 and any(size is None for size in output_size):
        shape = arguments.shape_of("adaptive_avg_pool", input)[-len(output_size) :]
        pairs = zip(output_size, shape, strict=True)
        output_size = [own if size is None else size for size, own in pairs]
    return integers("output_size", output_size)


class MaxPool(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self,
        input: Kind,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: Literal[False] = False,
    ) -> Kind: ...
    @overload
    def __call__(self, input: Kind, *args: Any, **kwargs: Any) -> tuple[Kind, Kind]: ...


class AvgPool(Protocol):
    def __call__(
        self,
        input: Kind,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Kind: ...


class AdaptiveAvgPool(Protocol):
    def __call__(self, input: Kind, output_size: int | Sequence[int | None]) -> Kind: ...


def _refuse_indices(*_: object) -> NoReturn:
    raise Unsupported("unimplemented", "no kernel gives the indices")


def _published(function: Any, op: Operator) -> Any:
    return arguments.published(function, op.name, f"``torch.nn.functional.{op.name}``.")


def _max_pool(rank: int) -> MaxPool:
    op = MAX_POOLS[rank - 1]
    by_torch = partial(getattr(F, op.name), return_indices=True)
    with_indices = replace(op, reference=by_torch, problem=_refuse_indices, gradient=None)

    def public(
        input: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        geometry = *window_of(kernel_size, stride, padding), integers("dilation", dilation)
        rounds_up = flag("ceil_mode", ceil_mode)
        if return_indices:  # which is another of torch's operators, and not one that autocast takes
            return call(with_indices, (input,), (*geometry, rounds_up))
        input = autocast_volume(input) if rank == 3 else input
        if rank == 1 and needs_gradient((input,)) and not input.is_contiguous():
            # Then eager pools it as a picture, which keeps its channels last.
            flat = [(one, *values) for one, values in zip((1, 1, 0, 1), geometry, strict=True)]
            return call(MAX_POOLS[1], (input.unsqueeze(-2),), (*flat, rounds_up)).squeeze(-2)
        return call(op, (input,), (*geometry, rounds_up))

    return _published(public, op)


def _avg_pool(rank: int) -> AvgPool:
    op = AVG_POOLS[rank - 1]

    def public(
        input: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        attributes = (
            *window_of(kernel_size, stride, padding),
            flag("ceil_mode", ceil_mode),
            flag("count_include_pad", count_include_pad),
            None if divisor_override is None else integer("divisor_override", divisor_override),
        )
        return call(op, (autocast_volume(input) if rank == 3 else input,), attributes)

    return _published(public, op)


def _adaptive_avg_pool(rank: int) -> AdaptiveAvgPool:
    op = ADAPTIVE_AVG_POOLS[rank - 1]

    def public(input: Any, output_size: int | Sequence[int | None]) -> Any:
        sizes = sizes_of(rank, input, output_size)
        return call(op, (autocast_volume(input) if rank == 3 else input,), (sizes,))

    return _published(public, op)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
