"""Whether tensors share memory, judged by addresses alone."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from primcache.core.layout import Meta, coalesce

# The exact question is NP-hard. Past this much work the answer is "they share", which is safe.
_MOST_WORK = 100_000


def _addresses(meta: Meta, address: int) -> np.ndarray[Any, Any]:
    """An array that covers a tensor's bytes, and is never read."""
    size = meta.dtype.itemsize
    shape, strides = coalesce(meta.shape, meta.order, meta.strides)
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "data": (address, True),
        "shape": shape,
        "strides": tuple(stride * size for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_memory(first: Meta, first_address: int, second: Meta, second_address: int) -> bool:
    """Whether two non-empty tensors have a byte in common. Interleaved ones may have none."""
    arrays = _addresses(first, first_address), _addresses(second, second_address)
    try:
        return bool(np.shares_memory(*arrays, _MOST_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def distinct_addresses(meta: Meta) -> int:
    """How many different addresses a tensor's elements have."""
    dims = sorted(zip(meta.strides, meta.shape, strict=True))
    dims = [(stride, size) for stride, size in dims if stride and size != 1]
    if not meta.numel:
        return 0
    # Each dimension that steps over all the inner ones multiplies the count; only the tangled
    # inner ones need enumerating.
    reach, tangled = 0, 0
    for index, (stride, size) in enumerate(dims):
        if stride <= reach:
            tangled = index + 1
        reach += stride * (size - 1)
    offsets = np.zeros(1, np.int64)
    for stride, size in dims[:tangled]:
        offsets = np.unique(offsets[:, None] + np.arange(size) * stride)
    count = len(offsets)
    for _, size in dims[tangled:]:
        count *= size
    return count
