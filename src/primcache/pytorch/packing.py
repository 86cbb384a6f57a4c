"""Weights held in their kernels' formats."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from primcache.core import native
from primcache.core.dtypes import BFLOAT16, FLOATS, INT8, UINT8, DType
from primcache.core.formats import WeightFormat
from primcache.core.front import front
from primcache.core.layout import Meta
from primcache.core.operator import Number, Operand, Packed
from primcache.core.steps import Matrix
from primcache.observe import extras, listeners
from primcache.pytorch import arrays, compat, huge_pages
from primcache.pytorch.panels import columns_of
from primcache.pytorch.tensors import dtype_of, empty, meta_of, torch_dtype

Precision = Literal["bfloat16", "int8"]

_FORMAT_VERSIONS = (1, 2)
"""The second has a precision too."""

_UNUSED = 0
"""In place of a thread count, for a format that no call has asked for yet."""

_snapshots: dict[int, weakref.ref[PackedWeight]] = {}


def check_precision(precision: object) -> None:
    if precision is not None and not (
        isinstance(precision, str) and precision in get_args(Precision)
    ):
        raise ValueError(f"precision must be None, 'bfloat16' or 'int8', got {precision!r}")


def _stored_dtype(meta: Meta, precision: Precision | None) -> DType:
    if precision == "int8" and len(meta.shape) <= 2:
        return INT8
    return BFLOAT16 if precision == "bfloat16" else meta.dtype


def panel_format(meta: Meta, precision: Precision | None) -> WeightFormat:
    """A weight as the matrix of our own products, whose bytes are the same on every processor."""
    matrix = Matrix(_stored_dtype(meta, precision), meta.shape[0], math.prod(meta.shape[1:]))
    return WeightFormat.of_matrix(matrix, torch.get_num_threads())


class PackedWeight:
    """A snapshot of a weight for `linear` or a convolution. Make one with `pack`.

    It takes its kernel's format at its first use, carries no gradient, and pickles as plain values.
    """

    def __init__(
        self,
        read: Callable[[], Tensor],
        meta: Meta,
        of_model: bool = False,
        precision: Precision | None = None,
    ) -> None:
        is_convolution = len(meta.shape) > 2
        self._read = self._read_source = read
        """What is packed is what is read, except in a cast that shares the original's buffers."""
        self._meta = meta
        self._precision = None if precision == "int8" and is_convolution else precision
        stored = _stored_dtype(meta, precision)
        # A convolution skips its padding, where torch would multiply it by these values.
        is_finite = not is_convolution or _is_finite(read(), torch_dtype(stored))
        self._operand = Packed(meta, is_finite, stored, of_model)
        self._layouts: dict[int, tuple[WeightFormat, Tensor]] = {}
        self._casts: dict[torch.dtype, PackedWeight] = {}
        self._is_frozen = False

    @classmethod
    def _of_panels(cls, panels: Tensor, meta: Meta, precision: Precision | None) -> PackedWeight:
        """A model's frozen weight on bytes in `panel_format`, which are not copied."""
        format = panel_format(meta, precision)
        if meta_of(panels) != Meta.dense((format.nbytes,), UINT8):
            raise ValueError(
                f"expected {format.nbytes} bytes for a packed weight of shape {meta.shape}, "
                f"got {panels.dtype} of shape {tuple(panels.shape)}"
            )
        packed = cls(partial(_unpacked, format, panels, meta), meta, True, precision)
        packed._freeze(format, panels)
        return packed

    def _in_panels(self) -> Tensor:
        """Its bytes in `panel_format`. If it holds none such, it does not keep these."""
        format = panel_format(self._meta, self._precision)
        alike = [data for other, data in list(self._layouts.values()) if format.is_like(other)]
        return alike[0] if alike else self._pack(format)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._meta.shape)

    @property
    def dtype(self) -> torch.dtype:
        """Of the weight that was packed, and so of the inputs that it takes."""
        return torch_dtype(self._meta.dtype)

    @property
    def precision(self) -> Precision | None:
        """How its products are stored and computed; None for its own dtype."""
        return self._precision

    @property
    def nbytes(self) -> int:
        """The bytes held in kernels' formats; 0 before the first use."""
        weights = self, *list(self._casts.values())
        buffers = {id(data): data for each in weights for _, data in list(each._layouts.values())}
        return sum(buffer.nbytes for buffer in buffers.values())

    def unpack(self) -> Tensor:
        """A new plain tensor with the values that it computes with.

        Packing these as int8 rounds them again.
        """
        values = self._rounded()
        return values if self._precision or self._is_frozen else values.clone()

    def __repr__(self) -> str:
        precision = f", precision={self._precision!r}" if self._precision else ""
        return f"PackedWeight(shape={self._meta.shape}, dtype={self.dtype}{precision})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._precision is None:
            return _unpickle, (1, self._read())
        return _unpickle, (2, self._read(), self._precision)

    def _rounded(self) -> Tensor:
        """`unpack`, with no copy where none is needed."""
        if self._precision is None or self._is_frozen:
            return self._read()
        if self._precision == "bfloat16" or not self._meta.numel:
            return self._read().to(torch.bfloat16, copy=True).to(self.dtype)
        held = next(iter(list(self._layouts.values())), None)
        if held is None:
            format = panel_format(self._meta, "int8")
            held = format, _packed(self._read_source(), format)
        return _unpacked(*held, self._meta)

    def _held_dtypes(self) -> list[torch.dtype]:
        """The dtypes of the inputs that it has been packed for: its own, and autocast's."""
        return [each.dtype for each in (self, *list(self._casts.values())) if each._layouts]

    def _cast(self, dtype: torch.dtype) -> PackedWeight:
        if dtype == self.dtype:
            return self
        if dtype not in self._casts:
            read, meta = self._read, self._meta._replace(dtype=dtype_of(dtype))
            cast = PackedWeight(
                lambda: read().to(dtype), meta, self._operand.of_model, self._precision
            )
            if self._precision == "int8":
                cast._layouts, cast._read_source = self._layouts, self._read_source
                cast._is_frozen = self._is_frozen
            self._casts[dtype] = cast
        return self._casts[dtype]

    def _buffer(self, format: WeightFormat) -> Tensor:
        """The values in a format, which replaces any other for its thread count."""
        held = self._layouts.get(format.threads)
        if held is not None and held[0] is format:
            return held[1]
        with native.building:
            alike = (data for other, data in self._layouts.values() if format.is_like(other))
            buffer = next(alike, None)
            if buffer is None:
                if not self._is_frozen:
                    self._layouts.pop(format.threads, None)
                start = time.perf_counter()
                buffer = self._pack(format)
                if listeners.active:
                    ms = (time.perf_counter() - start) * 1e3
                    extras.leave(format, extras.Extra(ms, self._why_packed(held is not None)))
            self._layouts[format.threads] = format, buffer
            self._layouts.pop(_UNUSED, None)
        return buffer

    def _pack(self, format: WeightFormat) -> Tensor:
        """Rounding to int8 a second time would change the values, so those are only moved."""
        if self._is_frozen and self._precision == "int8":
            return _from_panels(_to_panels(*next(iter(self._layouts.values()))), format)
        return _packed(self._read_source(), format)

    def _why_packed(self, had_a_format: bool) -> str:
        """An event's ``pack_reason``."""
        if had_a_format:
            return "format"
        if not extras.is_successor(self, self._operand):
            return "first"
        return "changed" if self._operand.of_model else "snapshot"

    def _freeze(self, format: WeightFormat, buffer: Tensor | None = None) -> None:
        """Lets go of the plain values, after packing them unless `buffer` has that done already."""
        buffer = _packed(self._read(), format) if buffer is None else buffer
        layouts, meta = {_UNUSED: (format, buffer)}, self._meta
        self._layouts = layouts
        self._read = self._read_source = lambda: _unpacked(
            *next(iter(list(layouts.values()))), meta
        )
        self._casts.clear()
        self._is_frozen = True


def _is_finite(values: Tensor, stored: torch.dtype) -> bool:
    if dtype_of(values.dtype) not in FLOATS or not values.numel():
        return True
    return all(bound.to(stored).isfinite() for bound in values.aminmax())


def _transferred(source: Tensor, format: WeightFormat, plain: Meta, unpacks: bool) -> Tensor:
    result = empty(plain) if unpacks else huge_pages.allocate(format.nbytes)
    plan = native.Plan(format.transfer(plain, unpacks))
    front.run_alone(plan, compat.address(source), result.data_ptr())
    return result


def _from_panels(panels: Tensor, format: WeightFormat) -> Tensor:
    return _transferred(panels, format, meta_of(panels), False) if format.chosen_for else panels


def _to_panels(format: WeightFormat, buffer: Tensor) -> Tensor:
    if not format.chosen_for:
        return buffer
    return _transferred(buffer, format, Meta.dense((format.in_panels.nbytes,), UINT8), True)


def _packed(values: Tensor, format: WeightFormat) -> Tensor:
    start = time.perf_counter()
    shape, _, dtype = format.values
    values = values.movedim(1, -1).flatten(1) if format.matrix else values.to(torch_dtype(dtype))
    is_transposed = len(shape) == values.dim() == 2 and not values.is_contiguous()
    values = (values.T if is_transposed else values).contiguous()
    plain = Meta.dense(shape, dtype_of(values.dtype), (1, 0) if is_transposed else None)
    if format.matrix:
        buffer = _from_panels(_transferred(values, format.in_panels, plain, False), format)
    else:
        buffer = _transferred(values, format, plain, False)
    extras.packing_clock.ms += (time.perf_counter() - start) * 1e3
    return buffer


def _unpacked(format: WeightFormat, buffer: Tensor, meta: Meta) -> Tensor:
    if format.matrix:
        plain = Meta.dense(format.values.shape, meta.dtype)
        rows = _transferred(_to_panels(format, buffer), format.in_panels, plain, True)
        columns, channels, *window = meta.shape
        values = rows.view(columns, *window, channels).movedim(-1, 1)
    else:
        plain = Meta.dense(*format.values[::2])
        values = _transferred(buffer, format, plain, True).view(meta.shape)
    wanted = Meta.dense(meta.shape, meta.dtype, meta.order)
    return values if meta_of(values) == wanted else empty(wanted).copy_(values)


def unpack_rows(weight: PackedWeight, panels: Tensor, indices: Tensor) -> Tensor:
    """``weight.unpack()[indices]``, which reads no more of its `panels` than those rows."""
    meta, count = weight._meta, indices.numel()
    if count:
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= meta.shape[0]:
            raise IndexError(
                f"index out of range: expected 0 to {meta.shape[0] - 1}, "
                f"got {lowest if lowest < 0 else highest}"
            )
    few = Meta.dense((count, meta.shape[1]), meta.dtype)
    if not count:
        return empty(few).view(*indices.shape, meta.shape[1])
    matrix = Matrix(weight._operand.stored, *meta.shape)
    chosen = columns_of(matrix, panels, indices.flatten())
    return _unpacked(panel_format(few, weight.precision), chosen, few).view(*indices.shape, -1)


def pack(weight: arrays.Array, *, precision: Precision | None = None) -> PackedWeight:
    """A snapshot of a `linear` or convolution weight. Later writes to `weight` don't reach it.

    `precision` says how its products are stored and computed: in the weight's own dtype, in
    ``"bfloat16"``, or in ``"int8"``, which a convolution's weight doesn't take up.
    """
    check_precision(precision)
    if isinstance(weight, PackedWeight):
        is_as_asked = precision in (None, weight.precision)
        return weight if is_as_asked else pack(weight._read(), precision=precision)
    weight = arrays.as_tensor("pack", weight)
    if not isinstance(weight, Tensor):
        raise TypeError(f"pack: expected a tensor, got {type(weight).__name__}")
    if not weight.is_cpu or weight.layout != torch.strided or weight.is_nested:
        raise ValueError(
            f"pack: expected a strided CPU tensor, got a {weight.layout} one on {weight.device}"
        )
    if not 2 <= weight.dim() <= 5:
        raise ValueError(f"pack: expected 2 to 5 dimensions, got shape {tuple(weight.shape)}")
    if precision and dtype_of(weight.dtype) not in FLOATS:
        raise ValueError(
            f"pack: expected a float32, bfloat16 or float16 weight for precision={precision!r}, "
            f"got {weight.dtype}"
        )
    # An inference tensor could not be saved for the gradient of a later call's input.
    with torch.inference_mode(False):
        snapshot = weight.detach().clone()
    if type(snapshot) is not Tensor:  # its memory need not hold its values
        raise TypeError(f"pack: expected a plain tensor or parameter, got {type(weight).__name__}")
    packed = PackedWeight(lambda: snapshot, meta_of(snapshot), precision=precision)
    # The callback runs no Python code, in which a KeyboardInterrupt would be lost.
    _snapshots[id(snapshot)] = weakref.ref(packed, partial(_snapshots.pop, id(snapshot)))
    return packed


def packed_form_of(tensor: Tensor) -> PackedWeight | Tensor:
    """The `PackedWeight` whose snapshot a traced graph passes in its stead, else the tensor."""
    reference = _snapshots.get(id(tensor))
    packed = reference() if reference else None
    return packed if packed is not None and compat.version(tensor) == 0 else tensor


def operand_of(value: object) -> Operand:
    if value is None:  # first, since asking torch's metaclass is slow
        return None
    if isinstance(value, Tensor):
        return meta_of(value)
    return value._operand if isinstance(value, PackedWeight) else Number(type(value))


def values_of(operand: Any) -> Any:
    """An operand as torch takes it."""
    return operand._rounded() if isinstance(operand, PackedWeight) else operand


def _unpickle(version: int, values: Tensor, precision: Precision | None = None) -> PackedWeight:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version not in _FORMAT_VERSIONS:
        raise ValueError(
            f"expected a packed weight of format 1 or 2, got format {version}: "
            "upgrade primcache to read it"
        )
    return pack(values, precision=precision)


_unpickle.__module__ = "primcache.runtime.packing"
