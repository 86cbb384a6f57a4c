"""Guards and Hypothesis strategies for users' own test suites."""

from __future__ import annotations

import importlib
from types import ModuleType

from primcache.testing.guards import expect_no_misses, expect_warm

__all__ = ["expect_no_misses", "expect_warm", "strategies"]


def __getattr__(name: str) -> ModuleType:
    # On demand, since Hypothesis is an extra.
    if name == "strategies":
        return importlib.import_module("primcache.testing.strategies")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
