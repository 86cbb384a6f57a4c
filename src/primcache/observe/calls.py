"""A call in the caller's own terms, and the events that it becomes."""

from __future__ import annotations

import inspect
import os
import string
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from primcache.observe.events import Event, Outcome

SITES = "__primcache_sites__"
"""The global in which a graph's generated code has the site of each of its lines."""
_GENERATED = "<eval_with_key>"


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


def is_library(file: str) -> bool:
    """Whether a source file is primcache's or torch's."""
    return file.startswith(_library_folders())


@lru_cache(4096)
def _origin(file: str) -> Literal["graph", "library", "user"]:
    return "graph" if file.startswith(_GENERATED) else "library" if is_library(file) else "user"


def at_site(site: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function, whose events then have this site."""
    return function(*arguments)


def call_site() -> str:
    """The ``file:line`` of the nearest caller outside primcache and torch.

    In a compiled graph, that is the line of the model from which the call was traced.
    """
    frame = inspect.currentframe()
    while frame is not None:
        origin = _origin(frame.f_code.co_filename)
        if origin == "user":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        if origin == "graph":
            if site := frame.f_globals.get(SITES, {}).get(frame.f_lineno):
                return str(site)
        elif frame.f_code is at_site.__code__ and (site := frame.f_locals["site"]):
            return str(site)
        frame = frame.f_back
    return ""
