"""A tensor of a run while that is being worked out: it has a layout, and no data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from primcache.core.errors import require
from primcache.core.layout import Dims, Meta
from primcache.pytorch.compat import storage_id
from primcache.pytorch.tensors import meta_of, torch_dtype


class StandIn(NamedTuple):
    meta: Meta
    offset: int = 0
    """In bytes, from the start of the input or result that it is a view of."""
    term: Any = None
    """Which of a `RunBuilder`'s values it is, while that records a call."""

    @property
    def shape(self) -> Dims:
        return self.meta.shape

    def viewed(self, view: Callable[[Tensor], Any]) -> StandIn | tuple[StandIn, ...]:
        """The stand-in for a view, or one for each of several."""
        shape, strides, dtype = self.meta
        base = torch.empty_strided(shape, strides, dtype=torch_dtype(dtype), device="meta")

        def stand_in(tensor: Tensor) -> StandIn:
            require(storage_id(tensor) == storage_id(base), "a view turns out to be a copy")
            offset = self.offset + int(tensor.storage_offset()) * dtype.itemsize
            return StandIn(meta_of(tensor), offset)

        views = view(base)
        return stand_in(views) if isinstance(views, Tensor) else tuple(map(stand_in, views))

    def of(self, result: Tensor) -> Tensor:
        """The view that it stands for."""
        shape, strides, dtype = self.meta
        return result.as_strided(shape, strides, self.offset // dtype.itemsize)
