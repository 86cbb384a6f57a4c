"""The public handles on the cache, and what a fork does to it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from primcache._version import __version__
from primcache.core import library, native, settings
from primcache.core.cache import plans
from primcache.core.front import front
from primcache.observe import listeners
from primcache.observe.blocks import block
from primcache.observe.counters import Entry, Stats
from primcache.observe.verbose import VerboseLog
from primcache.pytorch.arrays import plain

if TYPE_CHECKING:
    from typing_extensions import Unpack

_warm_ups: set[object] = set()
"""A token for each open `warming_up` block. Guarded by `native.building`."""


def stats() -> Stats:
    """A consistent snapshot of the counters, which count from the start of the process."""
    return plans.stats()


def entries() -> list[Entry]:
    """The plans in the LRU, most recent first. Looking changes nothing."""
    return plans.entries()


def clear() -> None:
    """Forgets all plans and the history of shapes. The counters keep counting."""
    plans.clear()


def configure(**changes: Unpack[settings.ProcessChanges]) -> None:
    """Changes settings for the whole process. If any value is bad, none changes.

    A smaller capacity evicts at once, and another `max_isa` clears the cache.
    """
    changes = _plain(changes)
    settings.validate(changes)
    with native.building:
        before = settings.process
        after = replace(before, **changes)
        if "onednn_capacity" in changes:
            library.loaded()  # a library that won't load must fail before anything has changed
        reopens = changes.keys() & {"verbose", "verbose_file"} or after.capacity != before.capacity
        log = _new_log(after) if reopens else None

        def apply() -> None:
            settings.process = after
            _tell_the_front()
            if reopens:
                listeners.replace_log(log)
            if "onednn_capacity" in changes:
                library.apply_onednn_capacity(after.onednn_capacity)
            if changes.keys() & {"capacity", "onednn_capacity"}:
                plans.resize(after.capacity)
            if after.max_isa != before.max_isa:
                plans.clear()

        try:
            apply()
        except BaseException:  # an interrupt must not leave the parts at odds
            apply()
            raise


def _plain(changes: Mapping[str, object]) -> Any:
    return {name: plain(value) for name, value in changes.items()}


def _tell_the_front() -> None:
    config = replace(settings.process, bypass_dynamic="never") if _warm_ups else settings.process
    front.set_settings(config.bits, config.capacity)


def _new_log(config: settings.Settings) -> VerboseLog | None:
    if not config.verbose:
        return None
    onednn = library.loaded()
    facts = (
        f"primcache v{__version__}",
        f"oneDNN v{onednn.version}" if onednn else "oneDNN none",
        f"torch v{torch.__version__}",
        f"isa:{onednn.isa if onednn else 'unknown'}",
        f"capacity:{config.capacity}",
    )
    return VerboseLog(config.verbose, config.verbose_file, facts)


@block
def override(**changes: Unpack[settings.LocalChanges]) -> Iterator[None]:
    """Changes `bypass_inplace`, `bypass_dynamic`, `route` or `strict` for this thread or task."""
    changes = _plain(changes)
    settings.validate(changes, tuple(settings.LocalChanges.__annotations__))
    outer = settings.local.get()
    token = settings.local.set(settings.Override({**(outer.changes if outer else {}), **changes}))
    try:
        yield
    finally:
        settings.local.reset(token)


@block
def warming_up() -> Iterator[None]:
    """In the block, every thread's new shapes enter the LRU at once, however many there are.

    Another thread's own `override` of `bypass_dynamic` still holds for it.
    """
    token = object()
    try:
        with native.building:
            _warm_ups.add(token)
            _tell_the_front()
        with override(bypass_dynamic="never"):
            yield
    finally:
        with native.building:
            _warm_ups.discard(token)
            _tell_the_front()


# In the order in which they nest. Held across a fork, none can reach the child in another
# thread's hands, and no plan can be half built.
_LOCKS = (native.building, listeners.lock)
_OMP_PAUSE_SOFT = 1


def _before_fork() -> None:
    for lock in _LOCKS:
        lock.acquire()
    # OpenMP's threads don't survive a fork, and a child that still had their pool would wait for
    # them for ever. This ends the calling thread's pool, and its next kernel starts another.
    ctypes.CDLL(native.EXTENSION_PATH).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _after_fork() -> None:
    for lock in reversed(_LOCKS):
        lock.release()


def _start_child() -> None:
    _after_fork()
    # Workers share the cores, so a child has more threads only if it asks for them.
    torch.set_num_threads(1)
    _warm_ups.clear()  # The threads that would end them are gone.
    _tell_the_front()
    clear()
    listeners.replace_log(_new_log(settings.process))


_tell_the_front()
listeners.replace_log(_new_log(settings.process))
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child)
