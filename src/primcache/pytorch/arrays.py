"""The door for NumPy arrays and other DLPack producers. Behind it there are only tensors.

An array with negative strides, a foreign byte order or unaligned elements is copied, and written
back if it is the destination. A destination is returned as it was given, and is never resized.
Only a tensor result has a gradient. An array on another device raises `ValueError`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from primcache.core.aliasing import distinct_addresses
from primcache.core.dtypes import UINT8
from primcache.core.errors import InplaceError
from primcache.core.layout import Meta

_DLPACK_CPU = 1


class Array(Protocol):
    """A tensor, a NumPy array or another producer of DLPack."""

    def __dlpack__(self) -> Any: ...


# With a bound in place of these choices, a parameter would seem to give a parameter.
Kind = TypeVar("Kind", Tensor, NDArray[Any], Array)
"""The kind of an operator's first operand, and so of its result."""


def plain(value: Any) -> Any:
    """A NumPy scalar as Python's, and a NumPy dtype as torch's. Any other value stays as it is."""
    if type(value) is tuple:
        return tuple(map(plain, value))
    if isinstance(value, np.generic):
        # A long double is its own item.
        return float(value) if isinstance(value, np.floating) else value.item()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        dtype = getattr(torch, np.dtype(value).name, None)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"expected a dtype that torch has, got NumPy's {np.dtype(value).name}")
        return dtype
    return value


def is_foreign(value: object) -> bool:
    return not isinstance(value, Tensor | np.generic) and hasattr(type(value), "__dlpack__")


def has_foreign(values: Sequence[object]) -> bool:
    return any(is_foreign(value) for value in values)


def call_on_tensors(
    name: str, function: Callable[[Any, Any], Tensor], operands: Sequence[Any], out: Any
) -> Any:
    """``function(operands, out)``, with the result in the kind of `out` or of the first operand."""
    written = _writable(name, out) if is_foreign(out) else None
    destination = out if written is None else _from_numpy(name, written)
    tensors = tuple(destination if each is out else as_tensor(name, each) for each in operands)
    kind = next(each for each in (out, *operands) if isinstance(each, Tensor) or is_foreign(each))
    keeps_gradients = torch.is_grad_enabled() and isinstance(kind, Tensor)
    with torch.set_grad_enabled(keeps_gradients), torch.autocast("cpu", enabled=False):
        result = function(tensors, destination)
    if written is not None and not _is_shareable(written):
        np.copyto(written, _to_numpy(result, written))
    if isinstance(result, tuple):
        return tuple(_in_kind(each, kind) for each in result)
    return _in_kind(result, kind) if out is None else out


def as_tensor(name: str, value: Any) -> Any:
    """An array as a tensor that must not be written to. Any other value stays as it is."""
    if not is_foreign(value):
        return value
    array = _as_numpy(name, value)
    return from_dlpack(value) if array is None else _from_numpy(name, array)


def _as_numpy(name: str, value: Any) -> Any:
    """NumPy tells what torch can't take, or would write to unasked. None for a dtype it lacks."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name}: expected an array without a mask, got a MaskedArray")
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if (device := value.__dlpack_device__())[0] != _DLPACK_CPU:
        raise ValueError(f"{name}: expected an array on the CPU, got DLPack device {device}")
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        return None


def _writable(name: str, out: Any) -> Any:
    array = _as_numpy(name, out)
    # A producer from before DLPack 1.0 can't say that it allows writes, and JAX's doesn't.
    if array is None or not array.flags.writeable:
        found = f"a read-only or immutable {type(out).__name__}"
        raise InplaceError(f"{name}: expected a writable destination, got {found}")
    if not _is_shareable(array) and array.size:  # its copy would hide this
        distinct = distinct_addresses(Meta(array.shape, tuple(map(abs, array.strides)), UINT8))
        if distinct != array.size:
            raise InplaceError(
                f"{name}: expected a destination whose {array.size} elements have an address "
                f"each, got {distinct} addresses"
            )
    return array


def require_writable_in_place(name: str, value: Any) -> None:
    """For an operand that is updated through the tensor that `as_tensor` makes of it."""
    if is_foreign(value) and not _is_shareable(_writable(name, value)):
        raise InplaceError(
            f"{name}: expected an array that can be updated where it lies, got one with negative "
            "strides, a foreign byte order or unaligned elements"
        )


def _is_shareable(array: Any) -> bool:
    has_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return bool(has_strides and array.dtype.isnative and array.flags.aligned)


def _from_numpy(name: str, array: Any) -> Tensor:
    is_bfloat16 = array.dtype.name == "bfloat16"  # from ml_dtypes
    if array.dtype.kind not in "biufc" and not is_bfloat16:
        raise TypeError(f"{name}: expected an array of numbers, got dtype {array.dtype}")
    if not _is_shareable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if is_bfloat16:
        return _from_numpy(name, array.view(np.int16)).view(torch.bfloat16)
    if not array.flags.writeable:  # torch would warn of writes, which never come
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def _to_numpy(result: Tensor, like: Any) -> Any:
    if result.dtype != torch.bfloat16:
        return result.numpy()
    if not (isinstance(like, np.ndarray) and like.dtype.name == "bfloat16"):
        raise TypeError("expected a result of a dtype that NumPy has, got bfloat16")
    return result.view(torch.int16).numpy().view(like.dtype)


def _in_kind(result: Tensor, kind: Any) -> Any:
    if isinstance(kind, Tensor):
        return result
    if isinstance(kind, np.ndarray) or not hasattr(kind, "__array_namespace__"):
        return _to_numpy(result, kind)
    return kind.__array_namespace__().from_dlpack(result)
