"""Lets torch open files that primcache stored, before any of primcache is loaded.

Nothing here imports the rest of the package until such a file is read. So ``import primcache``
stays cheap, and it is safe to run this in the middle of any module's ``import torch``.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


def load_operators() -> None:
    """Imports nearly all of the package, always from the same end.

    Threads that each began at a different module would wait for one another, and Python would
    settle that by handing out a half-imported one.
    """
    importlib.import_module("torch")  # a wheel has no OpenMP runtime but torch's
    importlib.import_module("primcache.ops")


def register_once_torch_is_imported() -> None:
    if sys.modules.get("torch"):
        _register(importlib.import_module("torch"))  # waits for a thread that is still importing it
    else:
        import wrapt

        wrapt.register_post_import_hook(_register, "torch")


def _register(torch: ModuleType) -> None:
    torch.serialization.add_safe_globals(
        [
            (_packed_weight, "primcache.runtime.packing._unpickle"),
            (_optimized_module, "primcache.models.modules._unpickle"),
        ]
    )
    # The namespace is a module: Python asks this function for a missing name, and then torch.
    torch.ops.primcache.__getattr__ = _define_operators


def _define_operators(name: str) -> None:
    if not name.startswith("_"):
        load_operators()
    raise AttributeError(name)


def _unpickle(module: str, *arguments: Any) -> Any:
    load_operators()
    return importlib.import_module(module)._unpickle(*arguments)


def _packed_weight(*arguments: Any) -> Any:
    return _unpickle("primcache.runtime.packing", *arguments)


def _optimized_module(version: int, original: type, *options: Any) -> Any:
    module = _unpickle("primcache.models.modules", version, original, *options)
    # ``weights_only`` restores the state of allowed classes only. The caller allowed the original.
    if type(module) is not original:
        name = f"primcache.optimized.{original.__module__}.{original.__qualname__}"
        sys.modules["torch"].serialization.add_safe_globals([(type(module), name)])
    return module
