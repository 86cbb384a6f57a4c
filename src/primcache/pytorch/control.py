"""The public handles on the cache, and what a fork does to it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

import primcache
from primcache.core import library, native, settings
from primcache.core.cache import plans
from primcache.core.front import front
from primcache.observe import listeners
from primcache.observe.counters import Entry, Stats
from primcache.observe.verbose import VerboseLog

if TYPE_CHECKING:
    from typing_extensions import Unpack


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

    A smaller capacity evicts at once.
    """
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
            front.set_settings(after.bits, after.capacity)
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


def _new_log(config: settings.Settings) -> VerboseLog | None:
    if not config.verbose:
        return None
    onednn = library.loaded()
    facts = (
        f"primcache v{primcache.__version__}",
        f"oneDNN v{onednn.version}" if onednn else "oneDNN none",
        f"torch v{torch.__version__}",
        f"isa:{onednn.isa if onednn else 'unknown'}",
        f"capacity:{config.capacity}",
    )
    return VerboseLog(config.verbose, config.verbose_file, facts)


@contextmanager
def override(**changes: Unpack[settings.LocalChanges]) -> Iterator[None]:
    """Changes `bypass_inplace`, `bypass_dynamic`, `route` or `strict` for this thread or task."""
    settings.validate(changes, tuple(settings.LocalChanges.__annotations__))
    outer = settings.local.get()
    token = settings.local.set(settings.Override({**(outer.changes if outer else {}), **changes}))
    try:
        yield
    finally:
        settings.local.reset(token)


def warming_up() -> AbstractContextManager[None]:
    """In the block, this thread's new shapes enter the LRU at once, however many there are."""
    return override(bypass_dynamic="never")


# In the order in which they nest. Held across a fork, none can reach the child in another
# thread's hands, and no plan can be half built.
_LOCKS = (native.building, listeners.lock)


def _before_fork() -> None:
    for lock in _LOCKS:
        lock.acquire()


def _after_fork() -> None:
    for lock in reversed(_LOCKS):
        lock.release()


def _start_child() -> None:
    _after_fork()
    # OpenMP's threads don't survive a fork: a kernel built for several would wait for ever.
    torch.set_num_threads(1)
    clear()
    listeners.replace_log(_new_log(settings.process))


front.set_settings(settings.process.bits, settings.process.capacity)
listeners.replace_log(_new_log(settings.process))
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child)
