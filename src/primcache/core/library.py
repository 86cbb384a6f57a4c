"""Finds and loads oneDNN, once, and knows which dtypes it can run here."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from primcache.core import native, settings
from primcache.core.dtypes import FLOAT32, FLOATS, DType
from primcache.core.errors import Unsupported
from primcache.core.layout import Meta
from primcache.core.primitive import Algorithm, Primitive

_SONAME = "libdnnl.so.3"
_VARIABLE = "PRIMCACHE_DNNL_LIBRARY"
PRIVATE_COPY = Path(native.EXTENSION_PATH).parent / "_onednn" / "libdnnl-primcache.so"
HOW_TO_GET_ONE = (
    "To get one, run `conda create --yes --prefix ./onednn --override-channels "
    "--channel conda-forge 'onednn=3.*=omp*'`, then "
    f'`export {_VARIABLE}="$PWD/onednn/lib/{_SONAME}"`.'
)


def _candidates() -> Iterator[str]:
    if PRIVATE_COPY.exists():
        yield str(PRIVATE_COPY)
    yield str(Path(sys.prefix, "lib", _SONAME))
    yield _SONAME


def _remedy(path: str, failure: str) -> str:
    """What to do about a named library that failed to load."""
    # torch has loaded the system's C++ runtime by now, so the library can't have its own.
    if outdated := re.search(r"([^/\s]+): version .\S+ not found", failure):
        newer = Path(path).absolute().with_name(outdated[1])
        if newer.exists():
            return (
                f"It needs the {newer.name} beside it: run "
                f'`export LD_PRELOAD="$LD_PRELOAD "{shlex.quote(str(newer))}` before Python starts.'
            )
    if PRIVATE_COPY.exists():
        return f"To use the one that comes with primcache, run `unset {_VARIABLE}`."
    return HOW_TO_GET_ONE


@functools.cache
def _find() -> native.Library | None:
    if named := os.environ.get(_VARIABLE):
        try:
            return native.load(named)
        except RuntimeError as error:
            failure = str(error).replace("`", "'")  # glibc's quotes; ours mark commands
            message = f"{_VARIABLE} must name a usable {_SONAME}, got {named!r}: {failure}"
            raise RuntimeError(f"{message}. {_remedy(named, failure)}") from None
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


def require(dtype: DType) -> None:
    """Raises `Unsupported` unless oneDNN can compute in a dtype here."""
    library = loaded()
    if library is None:
        raise Unsupported("no-library")
    if not runs(dtype):
        raise Unsupported("dtype", f"oneDNN {library.version} has no {dtype} on {library.isa}")
