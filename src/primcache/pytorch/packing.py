"""Weights held in their kernels' formats."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primcache.core import native
from primcache.core.dtypes import FLOATS
from primcache.core.front import front
from primcache.core.layout import Meta
from primcache.core.operator import Number, Operand, Packed
from primcache.core.steps import RESULT, Onednn, Steps, WeightFormat
from primcache.pytorch import compat, huge_pages
from primcache.pytorch.tensors import dtype_of, meta_of, torch_dtype

_FORMAT_VERSION = 1

_snapshots: weakref.WeakValueDictionary[int, PackedWeight] = weakref.WeakValueDictionary()


class PackedWeight:
    """A snapshot of a weight for `linear` or a convolution. Make one with `pack`.

    It takes oneDNN's layout at its first use, carries no gradient, and pickles as plain values.
    """

    def __init__(self, read: Callable[[], Tensor], meta: Meta, of_model: bool = False) -> None:
        self._read = read
        self._meta = meta
        # A convolution skips its padding, where torch would multiply it by these values.
        self._operand = Packed(meta, len(meta.shape) < 3 or _is_finite(read()), of_model)
        self._layouts: dict[int, tuple[WeightFormat, Tensor]] = {}
        self._casts: dict[torch.dtype, PackedWeight] = {}

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._meta.shape)

    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self._meta.dtype)

    @property
    def nbytes(self) -> int:
        """The bytes held in oneDNN's layouts; 0 before the first use."""
        buffers = {id(buffer): buffer for _, buffer in list(self._layouts.values())}
        casts = sum(cast.nbytes for cast in list(self._casts.values()))
        return casts + sum(buffer.nbytes for buffer in buffers.values())

    def unpack(self) -> Tensor:
        """A new plain tensor with the snapshot's values."""
        return self._read().clone()

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self._meta.shape}, dtype={self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_FORMAT_VERSION, self._read())

    def _cast(self, dtype: torch.dtype) -> PackedWeight:
        if dtype == self.dtype:
            return self
        if dtype not in self._casts:
            read = self._read
            self._casts[dtype] = PackedWeight(
                lambda: read().to(dtype), self._meta._replace(dtype=dtype_of(dtype))
            )
        return self._casts[dtype]

    def _buffer(self, format: WeightFormat) -> Tensor:
        """The values in a format, which replaces any other for its thread count."""
        held = self._layouts.get(format.threads)
        if held is not None and held[0] is format:
            return held[1]
        with native.building:
            layouts = self._layouts.values()
            alike = (data for other, data in layouts if native.is_same_format(format, other))
            buffer = next(alike, None)
            if buffer is None:
                self._layouts.pop(format.threads, None)
                buffer = _reorder(self._read(), format)
            self._layouts[format.threads] = format, buffer
        return buffer


def _is_finite(values: Tensor) -> bool:
    if dtype_of(values.dtype) not in FLOATS or not values.numel():
        return True
    return all(bound.isfinite() for bound in values.aminmax())


def _reorder(values: Tensor, format: WeightFormat) -> Tensor:
    shape, _, dtype = format.values
    if len(shape) == 2 and values.dim() == 2 and not values.is_contiguous():
        source, values = Meta.dense(shape, dtype, (1, 0)), values.T.contiguous()
    else:
        source, values = Meta.dense(shape, dtype), values.contiguous()
    steps = Steps()
    steps.add(Onednn(format.reorder_from(source), steps.slot(0, source), RESULT))
    plan = native.Plan(steps)
    buffer = huge_pages.allocate(native.format_bytes(format))
    front.run_alone(plan, compat.address(values), buffer.data_ptr())
    return buffer


def pack(weight: Tensor) -> PackedWeight:
    """A snapshot of a `linear` or convolution weight. Later writes to `weight` don't reach it."""
    if isinstance(weight, PackedWeight):
        return weight
    if not isinstance(weight, Tensor):
        raise TypeError(f"pack: expected a tensor, got {type(weight).__name__}")
    if not weight.is_cpu or weight.layout != torch.strided or weight.is_nested:
        raise ValueError(
            f"pack: expected a strided CPU tensor, got a {weight.layout} one on {weight.device}"
        )
    if not 2 <= weight.dim() <= 5:
        raise ValueError(f"pack: expected 2 to 5 dimensions, got shape {tuple(weight.shape)}")
    # An inference tensor could not be saved for the gradient of a later call's input.
    with torch.inference_mode(False):
        snapshot = weight.detach().clone()
    if type(snapshot) is not Tensor:  # its memory need not hold its values
        raise TypeError(f"pack: expected a plain tensor or parameter, got {type(weight).__name__}")
    packed = PackedWeight(lambda: snapshot, meta_of(snapshot))
    _snapshots[id(snapshot)] = packed
    return packed


def packed_form_of(tensor: Tensor) -> PackedWeight | Tensor:
    """The `PackedWeight` whose snapshot a traced graph passes in its stead, else the tensor."""
    packed = _snapshots.get(id(tensor))
    return packed if packed is not None and compat.version(tensor) == 0 else tensor


def operand_of(value: object) -> Operand:
    if isinstance(value, Tensor):
        return meta_of(value)
    if isinstance(value, PackedWeight):
        return value._operand
    return None if value is None else Number(type(value))


def values_of(operand: Any) -> Any:
    """An operand as torch takes it."""
    return operand._read() if isinstance(operand, PackedWeight) else operand


def _unpickle(version: int, values: Tensor) -> PackedWeight:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"expected a packed weight of format {_FORMAT_VERSION}, got format {version}: "
            "upgrade primcache to read it"
        )
    return pack(values)


_unpickle.__module__ = "primcache.runtime.packing"
