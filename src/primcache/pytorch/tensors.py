"""Between torch's tensors and the core's descriptions of them."""

from __future__ import annotations

import torch
from torch import Tensor

from primcache.core.dtypes import DType
from primcache.core.layout import Dims, Meta
from primcache.pytorch import compat

_DTYPES = {
    dtype: DType(str(dtype).removeprefix("torch."), dtype.itemsize)
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}


def dtype_of(dtype: torch.dtype) -> DType:
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


def meta_of(tensor: Tensor) -> Meta:
    return Meta(tuple(tensor.shape), tensor.stride(), dtype_of(tensor.dtype))


def form_of(meta: Meta) -> tuple[Dims, Dims, torch.dtype]:
    """The arguments of `compat.allocate`."""
    return meta.shape, meta.strides, torch_dtype(meta.dtype)


def empty(meta: Meta) -> Tensor:
    return compat.allocate(*form_of(meta))


def over(storage: torch.UntypedStorage, offset: int, meta: Meta) -> Tensor:
    """A new tensor on a storage, from `offset` elements on."""
    tensor = torch.empty(0, dtype=torch_dtype(meta.dtype), device="cpu")
    return tensor.set_(storage, offset, meta.shape, meta.strides)
