"""A call in the caller's own terms, and the events that it becomes."""

from __future__ import annotations

import inspect
import os
import string
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from primcache.observe.events import Event, Outcome


class Operand(NamedTuple):
    form: Literal["none", "number", "tensor", "packed"]
    dtype: str = ""
    """Empty unless the operand is a tensor or a packed weight."""
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    order: tuple[int, ...] = ()
    has_gaps: bool = False
    of_model: bool = False

    def __str__(self) -> str:
        letters = "".join(string.ascii_letters[dim % 52] for dim in self.order)
        layout = "packed" if self.form == "packed" else letters + "+" * self.has_gaps
        return f"{self.dtype}:{'x'.join(map(str, self.shape)) or 'scalar'}:{layout}"


@dataclass(eq=False)
class Call:
    op: str
    operands: Mapping[str, Operand]
    attributes: Mapping[str, Any]
    threads: int
    route: str = ""
    key: str = ""
    impl: str = ""

    def event(
        self,
        outcome: Outcome,
        reason: str | None = None,
        detail: str = "",
        site: str = "",
        *costs: Any,
    ) -> Event:
        """`costs` are the fields of an event from ``create_ms`` on."""
        return Event(self.op, outcome, reason, detail, self.impl, site, *self._spelled, *costs)

    @cached_property
    def _spelled(self) -> tuple[str, str, int, str]:
        operands = (f"{name}:{each}" for name, each in self.operands.items() if each.dtype)
        attributes = (
            f"{name}={'x'.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in self.attributes.items()
            if value is not None
        )
        return " ".join(operands), " ".join(attributes), self.threads, self.key


@cache
def _library_folders() -> tuple[str, ...]:
    modules = filter(None, map(sys.modules.get, ("primcache", "torch")))
    return tuple(f"{folder}{os.sep}" for module in modules for folder in module.__path__)


def call_site() -> str:
    """The ``file:line`` of the nearest caller outside primcache and torch."""
    frame, folders = inspect.currentframe(), _library_folders()
    while frame is not None and frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
