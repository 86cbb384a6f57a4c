"""Finds the values inside whatever a model takes or returns, and names them by their path."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ATOMS = (Tensor, np.ndarray, np.generic, bool, int, float, complex, str, bytes)


def leaves(value: object, path: str, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each tensor, array, number and string in `value`, with a path such as ``output.0.keys``."""
    if isinstance(value, _ATOMS):
        yield path, value
    elif id(value) not in above:
        for key, child in _children(value):
            yield from leaves(child, f"{path}.{key}", (*above, id(value)))


def _children(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return zip(value._fields, value, strict=True)
    if isinstance(value, tuple | list | deque):
        return enumerate(value)
    if isinstance(value, type | ModuleType | torch.nn.Module):
        return ()
    if dataclasses.is_dataclass(value):
        return ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    attributes: dict[str, object] = getattr(value, "__dict__", {})
    slots = (name for base in type(value).__mro__ for name in getattr(base, "__slots__", ()))
    return (attributes | {name: getattr(value, name, None) for name in slots}).items()


def tensors(value: object, path: str) -> dict[str, Tensor]:
    """The tensors among the `leaves`, themselves and not copies."""
    return {name: leaf for name, leaf in leaves(value, path) if isinstance(leaf, Tensor)}


def snapshot(value: object, path: str) -> dict[str, Tensor]:
    """Each of the `leaves` by name, `frozen`."""
    return {name: frozen(leaf) for name, leaf in leaves(value, path)}


def frozen(leaf: Any) -> Tensor:
    """A leaf as a dense CPU tensor that no later write can reach. Text becomes its bytes."""
    if isinstance(leaf, str | bytes) or (
        isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "biufc"
    ):
        return torch.tensor(list(repr(leaf).encode()), dtype=torch.uint8)
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
        return frozen(hex(leaf))
    tensor = leaf.detach() if isinstance(leaf, Tensor) else torch.from_numpy(np.array(leaf))
    if tensor.is_nested:
        tensor = torch.cat([row.flatten() for row in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    return tensor.to("cpu", copy=True)


def identical(first: Tensor, second: Tensor) -> bool:
    """Whether shape, dtype and every element agree, taking NaN as equal to NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
