"""Checks that several families share.

A check here never words an error for an invalid call: it raises `Unsupported`, and torch then
refuses the call with its own exception.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from primcache.core.dtypes import FLOATS, LARGEST, DType
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Number, Operand
from primcache.pytorch.arrays import as_tensor, plain
from primcache.pytorch.tensors import dtype_of, empty

_Function = TypeVar("_Function", bound=Callable[..., Any])

_EXACT = ("bool", "uint8", "int8", "int16", "int32", "int64")


def tensor(operand: Operand) -> Meta:
    if not isinstance(operand, Meta):
        raise Unsupported("unimplemented", "an operand is not a plain tensor")
    return operand


def is_exact(dtype: DType) -> bool:
    return dtype.name in _EXACT


def require_floating(dtype: DType) -> None:
    if dtype not in FLOATS:
        raise Unsupported("dtype", f"no kernel computes in {dtype}")


def is_real(value: object) -> bool:
    """Whether an attribute is a number that float32 can hold."""
    return isinstance(value, int | float) and abs(value) <= min(LARGEST, 2**63 - 1)


def promoted(first: Operand, second: Operand) -> DType:
    """The dtype in which torch combines two operands."""
    return dtype_of(torch.result_type(_stand_in(first), _stand_in(second)))


def _stand_in(operand: Operand) -> Any:
    if isinstance(operand, Number):
        return operand.kind(1)
    meta = tensor(operand)
    if not is_exact(meta.dtype) and meta.dtype.name != "float64":
        require_floating(meta.dtype)
    return empty(Meta.dense((1,) if meta.shape else (), meta.dtype))


def default_dtype() -> DType:
    return dtype_of(torch.get_default_dtype())


def integer(name: str, value: Any) -> int:
    """An integer argument. 1.0 and True equal 1, and so would pass for it in a cache key."""
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return operator.index(value)


def scalar(name: str, value: Any) -> Any:
    """A number as an attribute. Whatever else equals a number would pass for it in a cache key."""
    if type(value) is float or type(value) is int:
        return value
    value = plain(value)
    if isinstance(value, complex):
        return torch.tensor(value, dtype=torch.complex128, device="cpu")
    if not isinstance(value, (int, float, torch.Tensor, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return value


def flag(name: str, value: Any) -> bool:
    """A boolean argument. 1 equals True, and so would pass for it in a cache key."""
    if not isinstance(truth := plain(value), bool):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return truth


def canonical(value: float) -> float:
    """One spelling for numbers that are equal and so share a plan: 1, 1.0 and True; 0 and -0.0."""
    return value + 0.0


def integers(name: str, values: int | Sequence[int]) -> Dims:
    if type(values) is int:
        return (values,)
    if not isinstance(values, (tuple, list)):
        return (integer(name, values),)
    for value in values:
        if type(value) is not int:
            return tuple([integer(name, value) for value in values])
    return tuple(values)


def each(rank: int, values: Sequence[int]) -> Dims:
    """A parameter's value in each spatial dimension."""
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def batched(images: Meta, rank: int) -> Meta:
    """With a batch dimension, which an input with `rank` spatial ones may lack."""
    require(len(images.shape) in (rank + 1, rank + 2), "the input has the wrong rank")
    if len(images.shape) == rank + 2:
        return images
    shape, strides, dtype = images
    return Meta((1, *shape), (shape[0] * strides[0], *strides), dtype)


def as_pictures(images: Meta) -> Meta:
    """A batch with one spatial dimension gets a height of 1, as it does in torch's kernels."""
    if len(images.shape) != 3:
        return images
    (*outer, width), (*strides, step), dtype = images
    return Meta((*outer, 1, width), (*strides, width * step, step), dtype)


def shape_of(name: str, value: Any) -> Sequence[int]:
    """Of a tensor or another array."""
    given = value if hasattr(value, "shape") else as_tensor(name, value)
    if not hasattr(given, "shape"):
        raise TypeError(f"{name}: expected a tensor or an array, got {type(value).__name__}")
    return given.shape


def published(function: _Function, name: str, doc: str) -> _Function:
    """Names a generated function as ``primcache.NAME``, which also lets it be pickled."""
    function.__name__ = function.__qualname__ = name
    function.__module__ = "primcache"
    function.__doc__ = doc
    # torch.compile keeps its caches for each code object.
    function.__code__ = function.__code__.replace(co_name=name)
    return function
