"""Finds and loads oneDNN, once, and knows which dtypes it can run here."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from primcache.core import native, settings
from primcache.core.dtypes import FLOAT32, FLOATS, DType
from primcache.core.errors import Unsupported
from primcache.core.layout import Meta
from primcache.core.steps import Algorithm, Primitive

_SONAME = "libdnnl.so.3"
_VARIABLE = "PRIMCACHE_DNNL_LIBRARY"
HOW_TO_GET_ONE = (
    "Run `pip install onednn-cpu-gomp`, or install an OpenMP build of oneDNN 3.x "
    f"(conda-forge's `onednn=*=omp*`) and set {_VARIABLE} to its {_SONAME}."
)


def _candidates() -> Iterator[str]:
    try:
        files = importlib.metadata.files("onednn-cpu-gomp") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    yield from (os.path.normpath(str(file.locate())) for file in files if file.name == _SONAME)
    yield str(Path(sys.prefix, "lib", _SONAME))
    yield _SONAME


@functools.cache
def _find() -> native.Library | None:
    if named := os.environ.get(_VARIABLE):
        try:
            return native.load(named)
        except RuntimeError as error:
            message = f"{_VARIABLE} must name a usable {_SONAME}, got {named!r}: {error}"
            raise RuntimeError(message) from None
    failures = []
    for path in _candidates():
        try:
            return native.load(path)
        except RuntimeError as error:
            failures.append(str(error))
    warnings.warn(
        f"primcache found no usable oneDNN ({failures[0]}), so torch computes every call. "
        + HOW_TO_GET_ONE,
        RuntimeWarning,
        stacklevel=2,
    )
    return None


@functools.cache
def _default_onednn_capacity() -> int:
    return native.onednn_capacity()


def apply_onednn_capacity(capacity: int | None) -> None:
    """Resizes the cache inside oneDNN; None gives it back the size that it started with."""
    with native.building:
        if _find():
            default = _default_onednn_capacity()
            native.set_onednn_capacity(default if capacity is None else capacity)


@functools.cache
def loaded() -> native.Library | None:
    """The library in use, or None after one warning. A named one that won't load is an error."""
    with native.building:
        apply_onednn_capacity(settings.process.onednn_capacity)
        return _find()


@functools.cache
def runs(dtype: DType) -> bool:
    """Whether the library has optimised kernels for a dtype on this processor."""
    if dtype not in FLOATS or not loaded():
        return False
    row = Meta.dense((64,), dtype)
    probe = Primitive("eltwise", 1, row, row, algorithm=Algorithm("eltwise_abs"))
    return dtype == FLOAT32 or bool(native.implementation(probe))


def has_avx512() -> bool:
    library = loaded()
    return library is not None and library.isa.startswith(("avx512", "avx10"))


def has_avx2() -> bool:
    """Whether oneDNN may use AVX2 or more."""
    library = loaded()
    return library is not None and library.isa.startswith(("avx2", "avx512", "avx10"))


def require(dtype: DType) -> None:
    """Raises `Unsupported` unless oneDNN can compute in a dtype here."""
    library = loaded()
    if library is None:
        raise Unsupported("no-library")
    if not runs(dtype):
        raise Unsupported("dtype", f"oneDNN {library.version} has no {dtype} on {library.isa}")
