"""Packing and repairs: work that is done before a call's event is made, and waits to join it."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from threading import get_ident
from typing import NamedTuple

# Freezing packs weights for which no call may ever come.
_MOST_WAITING = 256


class Extra(NamedTuple):
    ms: float = 0.0
    reason: str = ""


@dataclass
class Clock:
    ms: float = 0.0


NONE = Extra()

packing_clock = Clock()
"""All the time that this process has spent packing weights."""

waiting: dict[tuple[int, Hashable], deque[Extra]] = {}
"""By thread and subject: a weight's format, or a repaired call's description."""
_packed: dict[Hashable, list[weakref.ref[object]]] = {}


def leave(subject: Hashable, extra: Extra) -> None:
    waiting.setdefault((get_ident(), subject), deque(maxlen=_MOST_WAITING)).append(extra)


def claim(subject: Hashable) -> Extra:
    """The oldest that this thread left for `subject`, or `NONE`."""
    key = get_ident(), subject
    queue = waiting.pop(key, None)
    if not queue:
        return NONE
    extra = queue.popleft()
    if queue:
        waiting[key] = queue
    return extra


def is_successor(weight: object, form: Hashable) -> bool:
    """Notes a weight that is being packed, and says if it takes the place of one that is gone.

    That tells a weight that is packed over and over from a model's many layers of one form.
    """
    known = _packed.setdefault(form, [])
    for place, other in enumerate(known):
        if other() is None:
            known[place] = weakref.ref(weight)
            return True
    known.append(weakref.ref(weight))
    return False


def forget() -> None:
    waiting.clear()
    _packed.clear()
