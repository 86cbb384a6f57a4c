"""The one place that decides whether a packed form of a model's weights is still current.

Nothing here keeps a weight alive, or holds a weak reference to a parameter, which would make
``torch.utils.swap_tensors`` refuse it. Entries hang on the weights' storages and die with them.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from primcache.core import library
from primcache.core.dtypes import FLOATS
from primcache.core.front import Stamp, front
from primcache.core.settings import current as current_settings
from primcache.models.frozen import contents_of
from primcache.models.weights import watching
from primcache.pytorch import compat
from primcache.pytorch.packing import PackedWeight, Precision
from primcache.pytorch.tensors import dtype_of, meta_of, over


class Derivation(NamedTuple):
    """How a layer's weight and bias follow from a model's tensors and some settings."""

    weight: Callable[..., Tensor]
    bias: Callable[..., Tensor | None] | None = None
    scaling: Callable[..., Tensor] | None = None
    """For a frozen weight, which it gets packed: a bias that also scales each output."""
    is_sound: Callable[..., bool] | None = None
    """Whether it holds for these values. Otherwise they are read afresh."""


AS_STORED = Derivation(lambda weight: weight)
TRANSPOSED = Derivation(lambda weight: weight.T)


class Source(NamedTuple):
    """The arguments of `current`."""

    derivation: Derivation
    parameters: Sequence[Any]
    statistics: Sequence[Any] = ()
    settings: tuple[Hashable, ...] = ()
    precision: Precision | None = None

    @property
    def members(self) -> list[Any]:
        return [*self.parameters, *self.statistics, *self.settings]


class Entry(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None
    stamp: Stamp | None = None
    """None for a frozen weight, which can't change."""
    settings: tuple[Hashable, ...] = ()
    storages: Mapping[int, weakref.ref[torch.UntypedStorage]] = {}
    """The parameters' storages by `compat.storage_id`. The death of any drops the entry."""


_Key = tuple[int, Derivation, Precision | None, tuple[int, ...]]
"""The last are its partners: a weight may be folded with several norms."""

_entries: dict[_Key, Entry] = {}
"""An entry can vanish at any allocation, so loops go over a copy."""
# Keeps `forget` from missing an entry that another thread is deriving from the old values.
_lock = threading.RLock()


def current(
    derivation: Derivation,
    parameters: Sequence[Any],
    statistics: Sequence[Tensor] = (),
    settings: tuple[Hashable, ...] = (),
    precision: Precision | None = None,
) -> Entry | None:
    """The packed weight for these tensors as they are now, or None if they must be read afresh.

    The derivation gets the parameters, statistics and settings, in that order. A parameter may be
    None. Parameters are watched for writes, and `statistics` are compared whole.
    """
    weight = parameters[0]
    # Statistics may be computed afresh for each call, so they name only a norm without parameters.
    partners = (*parameters[1:], *statistics) if parameters[-1] is None else parameters[1:]
    key = id(weight), derivation, precision, tuple(map(id, partners))
    if entry := _if_current(key, parameters, statistics, settings):
        return entry
    given = parameters
    if contents := contents_of(weight):
        if derivation is (TRANSPOSED if contents.is_transposed else AS_STORED):
            return Entry(contents.packed, None)
        # Only our own kernels scale their sums.
        if derivation.scaling is None or current_settings().keeps_to_onednn:
            return None
        parameters = None, *parameters[1:]  # it needs no watching, but may have been cast
        entry = _if_current(key, parameters, statistics, settings)
        if entry and entry.weight is contents.packed:
            return entry
        _entries.pop(key, None)
    elif (
        type(weight) is not Parameter
        or dtype_of(weight.dtype) not in FLOATS
        or not library.loaded()
    ):
        return None
    if any(watching.watch(each) for each in parameters if each is not None):
        _entries.pop(key, None)
        return None
    with _lock, torch.inference_mode(False), torch.no_grad():
        # Another thread may have been first. Its packing would pass for a write under way.
        if entry := _if_current(key, parameters, statistics, settings):
            return entry
        # Before any value is read, so that a write in between shows at the next call.
        if (stamp := front.take_stamp(parameters, statistics)) is not None:
            return _derive(key, stamp, given, statistics, settings)
    if any(each is not None and not front.is_marked(each) for each in parameters):
        # A mark was cleared just now. Reading afresh would change this one call's precision.
        return current(derivation, given, statistics, settings, precision)
    return None


def _if_current(
    key: _Key, parameters: Sequence[Any], statistics: Sequence[Any], settings: object
) -> Entry | None:
    entry = _entries.get(key)
    is_current = (
        entry is not None
        and front.matches_stamp(entry.stamp, parameters, statistics)
        and entry.settings == settings
    )
    return entry if is_current else None


def _derive(
    key: _Key,
    stamp: Stamp,
    parameters: Sequence[Tensor | None],
    statistics: Sequence[Tensor],
    settings: tuple[Hashable, ...],
) -> Entry | None:
    _, derivation, precision, partners = key
    _entries.pop(key, None)
    if contents := contents_of(parameters[0]):
        parameters = getattr(parameters[0], "held", parameters[0]), *parameters[1:]
    readers = [_weak_reader(tensor) for tensor in parameters]
    snapshots = [tensor.clone() for tensor in statistics]

    def sources() -> list[Any]:
        return [*(read() for read in readers), *snapshots, *settings]

    def read_weight() -> Tensor:
        return derivation.weight(*sources())

    if derivation.is_sound and not derivation.is_sound(*sources()):
        return None
    if contents and derivation.scaling:
        weight = contents.packed
        bias: Tensor | None = derivation.scaling(weight, *sources()[1:])
    else:
        weight = PackedWeight(read_weight, meta_of(read_weight()), True, precision)
        bias = derivation.bias(*sources()) if derivation.bias else None
    # A callback written in Python would swallow a KeyboardInterrupt that arrived while it ran.
    # This one gets the dead reference as the default for `pop`.
    drop = functools.partial(_entries.pop, key)
    storages = {
        compat.storage_id(tensor): weakref.ref(tensor.untyped_storage(), drop)
        for tensor in (*parameters, *(it for it in statistics if id(it) in partners))
        if tensor is not None
    }
    entry = _entries[key] = Entry(weight, bias, stamp, settings, storages)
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


def _with_storage(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [it for it in tensors if type(it) in (Parameter, Tensor) and compat.has_storage(it)]


def _derived_from(tensors: Iterable[Tensor]) -> dict[_Key, Entry]:
    storages = set(map(compat.storage_id, _with_storage(tensors)))
    entries = _entries.copy().items()
    return {key: entry for key, entry in entries if not storages.isdisjoint(entry.storages)}


def forget(tensors: Iterable[Tensor]) -> None:
    """Drops everything that was derived from the memory of these tensors."""
    stored = _with_storage(tensors)
    for tensor in stored:
        watching.reconsider(tensor)
    with _lock:
        for key in _derived_from(stored):
            _entries.pop(key, None)


def packed_forms(tensors: Iterable[Tensor]) -> set[PackedWeight]:
    """What has been derived from these weights, or stands in their place."""
    weights = list(tensors)
    owners = set(map(id, weights))
    derived = (entry for key, entry in _derived_from(weights).items() if key[0] in owners)
    return {entry.weight for entry in derived} | {
        it.packed for it in map(contents_of, weights) if it
    }


def packed_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in packed_forms(tensors))


def _replace_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)
