"""The public handles on the cache, and what a fork does to it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from primcache.runtime import library, native, observers, recipe, settings
from primcache.runtime.cache import plans
from primcache.runtime.counters import Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


def stats() -> Stats:
    """A consistent snapshot of the counters, which count from the start of the process."""
    return plans.stats()


def clear() -> None:
    """Forgets all plans and the history of shapes. The counters keep counting."""
    plans.clear()
    recipe.forget_all()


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
        if changes.keys() & {"verbose", "verbose_file"} or after.capacity != before.capacity:
            observers.open_log(after)
        settings.process = after
        if "onednn_capacity" in changes:
            library.apply_onednn_capacity(after.onednn_capacity)
        if changes.keys() & {"capacity", "onednn_capacity"}:
            observers.publish(None, plans.resize(after.capacity))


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


# In the order in which they nest. Held across a fork, none can reach the child in another
# thread's hands, and no plan can be half built.
_LOCKS = (native.building, observers.lock, plans.lock)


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
    observers.open_log(settings.process)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_start_child)
