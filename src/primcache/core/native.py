"""The only module that touches cffi: turns the records of `steps` into native objects."""

from __future__ import annotations

import os
import re
import threading
import weakref
from collections import OrderedDict
from functools import cache, partial
from typing import Any, NamedTuple

import primcache._native as _native
from primcache.core import settings
from primcache.core.collector import Steps
from primcache.core.dtypes import BOOL, FLOATS, INT8, INT32, UINT8, DType
from primcache.core.errors import Unsupported
from primcache.core.layout import Meta
from primcache.core.primitive import Algorithm, Primitive
from primcache.core.steps import RESULT, Finish, Matrix, Product, Typed

ffi, lib = _native.ffi, _native.lib
EXTENSION_PATH: str = _native.__file__

_DTYPES = {
    dtype: getattr(lib, f"PC_{dtype.name.upper()}") for dtype in (*FLOATS, BOOL, INT8, UINT8, INT32)
}

building: threading.RLock = threading.RLock()
"""Held around everything that takes oneDNN's own locks, so that a fork can wait for it."""


class Library(NamedTuple):
    path: str
    version: str
    isa: str
    kept_scratch_bytes: int


class Features(NamedTuple):
    """``pc_features``."""

    isa: int
    has_byte_dot: bool
    has_bfloat16_dot: bool
    is_emulated: bool


def _cap(max_isa: settings.Isa | None) -> int:
    return settings.ISAS.index(max_isa or settings.ISAS[-1])


@cache
def features(max_isa: settings.Isa | None) -> Features:
    """What our kernels may use on this processor, under a cap."""
    found = lib.pc_features_up_to(_cap(max_isa))
    return Features(found.isa, *(bool(getattr(found, name)) for name in Features._fields[1:]))


def error_for(status: int) -> Exception:
    """The exception for the status that this thread's last native call returned."""
    message = ffi.string(lib.pc_last_error()).decode(errors="replace")
    if status == lib.PC_UNIMPLEMENTED:
        return Unsupported("unimplemented", message)
    if status == lib.PC_REFERENCE_ONLY:
        return Unsupported("reference-kernel", message)
    return MemoryError(message) if status == lib.PC_NO_MEMORY else RuntimeError(message)


def _check(status: int) -> None:
    if status:
        raise error_for(status)


def load(path: str) -> Library:
    """Binds the native layer to a libdnnl; raises RuntimeError if that one is unusable."""
    found = ffi.new("pc_library *")
    _check(lib.pc_load(os.fsencode(path), found))
    isa = ffi.string(found.isa).decode().removeprefix("cpu_isa_")
    version = f"{found.major}.{found.minor}.{found.patch}"
    return Library(path, version, isa, found.kept_scratch_bytes)


def onednn_capacity() -> int:
    with building:
        return int(lib.pc_onednn_capacity())


def set_onednn_capacity(capacity: int) -> None:
    with building:
        Kernel.cache_changes += 1
        _check(lib.pc_set_onednn_capacity(capacity))


class Kernel:
    """oneDNN's choice of implementation for a primitive. Get one from `choose`."""

    cache_changes = 0
    """Counts what may have evicted something from oneDNN's own cache."""

    def __init__(self, primitive: Primitive) -> None:
        layout = choose(primitive.layout_of) if primitive.layout_of else None
        chosen = ffi.new("pc_kernel **")
        _check(lib.pc_kernel_choose(_primitive_struct(primitive, layout), chosen))
        self.handle = ffi.gc(chosen[0], lib.pc_kernel_free)
        self.name: str = ffi.string(lib.pc_kernel_name(self.handle)).decode()
        self.is_compiled = False
        self.chosen_after = Kernel.cache_changes

    @property
    def weights_bytes(self) -> int:
        return int(lib.pc_kernel_weights_bytes(self.handle))

    def has_layout_of(self, other: Kernel) -> bool:
        return bool(lib.pc_kernel_same_layout(self.handle, other.handle))


# An interrupt may come wherever Python's code runs. It would leave a table that is written in
# Python half changed, and would be lost in the callbacks of a WeakValueDictionary.
_kernels_in_use: dict[Primitive, weakref.ref[Kernel]] = {}
# Some of these stand for a layout, and are never compiled. The rest wait between
# the choice of a candidate and the building of its plan.
_uncompiled: OrderedDict[Primitive, Kernel] = OrderedDict()
_refusals: OrderedDict[Primitive, tuple[str, str]] = OrderedDict()
_MOST_UNCOMPILED, _MOST_REFUSALS = 128, 1024


def _remember(table: OrderedDict[Primitive, Any], key: Primitive, value: object, most: int) -> None:
    table[key] = value
    table.move_to_end(key)
    while len(table) > most:
        table.popitem(last=False)


def choose(primitive: Primitive) -> Kernel:
    """The kernel for a primitive, shared with the plans that have it. Raises `Unsupported`."""
    with building:
        if (in_use := _kernels_in_use.get(primitive)) and (kernel := in_use()):
            return kernel
        try:
            if primitive in _refusals:
                raise Unsupported(*_refusals[primitive])
            kernel = _uncompiled.get(primitive) or Kernel(primitive)
        except Unsupported as refusal:
            _remember(_refusals, primitive, (refusal.reason, refusal.detail), _MOST_REFUSALS)
            raise
        _remember(_uncompiled, primitive, kernel, _MOST_UNCOMPILED)
        return kernel


def is_compiled(primitive: Primitive) -> bool:
    """Whether a plan holds its kernel, which another can then share without building."""
    in_use = _kernels_in_use.get(primitive)
    return in_use is not None and in_use() is not None


def _compiled(primitive: Primitive) -> Kernel:
    with building:
        kernel = choose(primitive)
        if not kernel.is_compiled:
            _uncompiled.pop(primitive, None)
            # A choice may come from oneDNN's cache, and point into freed memory. That is safe to
            # compile only as a hit: after an eviction, the code can lack its activation.
            if kernel.chosen_after != Kernel.cache_changes:
                kernel = Kernel(primitive)
            Kernel.cache_changes += 1
            try:
                _check(lib.pc_kernel_compile(kernel.handle))
            except Unsupported as refusal:
                _remember(_refusals, primitive, (refusal.reason, refusal.detail), _MOST_REFUSALS)
                raise
            kernel.is_compiled = True
            forget = partial(_kernels_in_use.pop, primitive)
            _kernels_in_use[primitive] = weakref.ref(kernel, forget)
        return kernel


def forget_kernels() -> None:
    """Drops all that is kept of primitives, apart from the kernels that plans hold."""
    with building:
        _uncompiled.clear()
        _refusals.clear()


def implementation(primitive: Primitive) -> str:
    """The name of the kernel that would run a primitive, or "" if there is no optimised one."""
    try:
        return choose(primitive).name
    except Unsupported:
        return ""


def matrix_bytes(matrix: Matrix) -> tuple[int, int]:
    """Where its tail starts, and where it ends."""
    struct = ffi.new("pc_matrix *", _field(matrix))
    return lib.pc_matrix_tail(struct), lib.pc_matrix_bytes(struct)


def rotated_size(inner: int) -> int:
    """The inner size of an int8 product, with the padding that its rotation needs."""
    return int(lib.pc_rotated_size(inner))


class Plan:
    """Steps, and the kernels that they run. Immutable, and safe on any number of threads."""

    __slots__ = ("_kernels", "address", "handle")

    def __init__(self, steps: Steps) -> None:
        self._kernels = {primitive: _compiled(primitive) for primitive in steps.primitives}
        scans = [
            (place, _DTYPES[meta.dtype], meta.numel, guard.low, guard.high, guard.tiny)
            for place, meta, guard in steps.scans
        ]
        slots = [steps.slots.get(slot) for slot in range(RESULT.slot + 1)]
        outline = (
            _cap(settings.process.max_isa),
            steps.threads,
            ffi.new("pc_scan[]", scans),
            len(scans),
            getattr(lib, f"PC_WATCH_{steps.watch.upper()}"),
            [meta.span if meta else 0 for meta in slots] + [steps.scratch_bytes],
            [meta.dtype.itemsize if meta else 1 for meta in slots],
        )
        created = ffi.new("pc_plan **")
        _check(lib.pc_plan_create(ffi.new("pc_outline *", outline), created))
        self.handle = ffi.gc(created[0], lib.pc_plan_free)
        self.address = int(ffi.cast("uintptr_t", self.handle))
        for step in steps.items:
            struct, add = _interface_of(type(step).__name__)
            fields = {
                name: self._kernels[value].handle if name == "kernel" else _field(value)
                for name, value in step._asdict().items()
                if value is not None
            }
            _check(add(self.handle, ffi.new(struct, fields)))


@cache
def _interface_of(step: str) -> tuple[str, Any]:
    """`CheckMoments` is the struct ``pc_check_moments``, which ``pc_add_check_moments`` takes."""
    name = re.sub("(?<!^)(?=[A-Z])", "_", step).lower()
    return f"pc_{name} *", getattr(lib, f"pc_add_{name}")


def _field(value: Any) -> Any:
    convert = _CONVERSIONS.get(type(value))
    return convert(value) if convert else value


def _primitive_struct(primitive: Primitive, layout: Kernel | None = None) -> Any:
    given = primitive._replace(layout_of=None)._asdict()
    fields = {name: _field(value) for name, value in given.items() if value is not None}
    fields["kind"] = getattr(lib, f"PC_{primitive.kind.upper()}")
    fields["layout_of"] = layout.handle if layout else ffi.NULL
    return ffi.new("pc_primitive *", fields)


_RECORDS = Algorithm, Finish, Matrix, Product, Typed
_CONVERSIONS: dict[type, Any] = {
    str: str.encode,
    DType: _DTYPES.__getitem__,
    Meta: lambda meta: (_DTYPES[meta.dtype], len(meta.shape), meta.shape, meta.strides),
    **dict.fromkeys(_RECORDS, lambda record: [*map(_field, record)]),
    Primitive: _primitive_struct,
}
