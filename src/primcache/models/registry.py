"""The one place that decides whether a packed form of a model's weights is still current.

Nothing here keeps a weight alive, or holds a weak reference to a parameter, which would make
``torch.utils.swap_tensors`` refuse it. Entries hang on the weights' storages and die with them.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from ctypes import string_at
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from primcache.core import library
from primcache.core.front import front
from primcache.pytorch import compat
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.tensors import dtype_of, meta_of, over


class Derivation(NamedTuple):
    """How a layer's weight and bias follow from a model's tensors and some settings."""

    weight: Callable[..., Tensor]
    bias: Callable[..., Tensor | None] | None = None


AS_STORED = Derivation(lambda weight: weight)


class Source(NamedTuple):
    """The arguments of `current`."""

    derivation: Derivation
    parameters: Sequence[Any]
    statistics: Sequence[Any] = ()
    settings: tuple[Hashable, ...] = ()

    @property
    def members(self) -> list[Any]:
        return [*self.parameters, *self.statistics, *self.settings]


class Entry(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None
    stamp: list[Hashable]


_entries: dict[tuple[int, Derivation], Entry] = {}
_keys_by_storage: dict[int, set[tuple[int, Derivation]]] = {}
# Reentrant, since a storage can die, and drop its entries, at any allocation.
_lock = threading.RLock()


def current(
    derivation: Derivation,
    parameters: Sequence[Any],
    statistics: Sequence[Tensor] = (),
    settings: tuple[Hashable, ...] = (),
) -> Entry | None:
    """The packed weight for these tensors as they are now, or None if they must be read afresh.

    The derivation gets the parameters, statistics and settings, in that order. A parameter may be
    None. `statistics` are compared by value, since batch norm writes them without a trace.
    """
    stamp: list[Hashable] = [settings]
    try:
        for tensor in parameters:
            if type(tensor) is Parameter:
                stamp += (id(tensor), compat.version(tensor), compat.address(tensor))
                stamp += (tensor.dtype, tensor.shape, tensor.stride())
            elif tensor is None:
                stamp.append(None)
            else:
                return None  # it is likely to be new on each call, and not worth packing
        stamp += map(_bytes_of, statistics)
    except RuntimeError:  # it has no version counter, or no plain storage
        return None
    key = id(parameters[0]), derivation
    entry = _entries.get(key)
    if entry and entry.stamp == stamp:
        return entry
    if not library.runs(dtype_of(parameters[0].dtype)) or not all(map(_is_tracked, parameters)):
        return None
    with _lock, torch.inference_mode(False), torch.no_grad():
        return _derive(key, stamp, parameters, statistics, settings)


def _is_tracked(tensor: Tensor | None) -> bool:
    return tensor is None or (front.is_plain(tensor) and not tensor.is_inference())


def _bytes_of(tensor: Tensor) -> tuple[torch.dtype, bytes]:
    """Several times cheaper to compare than the tensor itself."""
    if not front.is_plain(tensor) or not tensor.is_contiguous():
        raise RuntimeError("expected a contiguous CPU tensor")
    return tensor.dtype, string_at(compat.address(tensor), tensor.nbytes)


def _derive(
    key: tuple[int, Derivation],
    stamp: list[Hashable],
    parameters: Sequence[Tensor | None],
    statistics: Sequence[Tensor],
    settings: tuple[Hashable, ...],
) -> Entry:
    derivation = key[1]
    _entries.pop(key, None)
    readers = [_weak_reader(tensor) for tensor in parameters]
    snapshots = [tensor.clone() for tensor in statistics]

    def sources() -> list[Any]:
        return [*(read() for read in readers), *snapshots, *settings]

    def read_weight() -> Tensor:
        return derivation.weight(*sources())

    weight = PackedWeight(read_weight, meta_of(read_weight()), of_model=True)
    bias = derivation.bias(*sources()) if derivation.bias else None
    entry = _entries[key] = Entry(weight, bias, stamp)
    for tensor in parameters:
        if tensor is not None:
            storage = compat.storage_id(tensor)
            if storage not in _keys_by_storage:
                weakref.finalize(tensor.untyped_storage(), _storage_died, storage).atexit = False
            _keys_by_storage.setdefault(storage, set()).add(key)
    return entry


def _weak_reader(tensor: Tensor | None) -> Callable[[], Tensor | None]:
    """Reads the tensor's memory for as long as someone else holds it, as any caller does."""
    if tensor is None:
        return lambda: None
    storage = weakref.ref(tensor.untyped_storage())
    meta, offset = meta_of(tensor), int(tensor.storage_offset())

    def read() -> Tensor:
        alive = storage()
        if alive is None:
            raise RuntimeError("a model's weight was replaced while a call was using it")
        return over(alive, offset, meta)

    return read


def _storage_died(storage: int) -> None:
    with _lock:
        for key in _keys_by_storage.pop(storage, ()):
            _entries.pop(key, None)


def _keys_of(tensors: Iterable[Tensor]) -> set[tuple[int, Derivation]]:
    plain = (tensor for tensor in tensors if type(tensor) in (Parameter, Tensor))
    storages = [compat.storage_id(t) for t in plain if t.layout is torch.strided]
    return set().union(*(_keys_by_storage.get(storage, ()) for storage in storages))


def forget(tensors: Iterable[Tensor]) -> None:
    """Drops everything that was derived from the memory of these tensors."""
    with _lock:
        for key in _keys_of(tensors):
            _entries.pop(key, None)


def packed_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory held in oneDNN's layouts for these tensors."""
    weights = list(tensors)
    owners = set(map(id, weights))
    with _lock:
        entries = [_entries.get(key) for key in _keys_of(weights) if key[0] in owners]
    return sum(entry.weight.nbytes for entry in entries if entry)


@compat.hidden_from_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    # Fused optimisers write without moving the version counter.
    if _entries:
        forget(tensor for group in optimizer.param_groups for tensor in group["params"])


@functools.cache
def watch_optimizers() -> None:
    """Hooks into every optimiser of the process, once there is a model that needs it."""
    register_optimizer_step_post_hook(_after_step)


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)
