"""PyTorch CPU tensors through oneDNN, with a primitive cache that explains every miss."""

import importlib as _importlib

import lazy_loader

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name in __all__ and name not in ("Event", "report"):  # those two need no torch
        # The package imports all its modules. Threads that each began at a different one would
        # wait for one another, and Python would settle that by handing out a half-imported module.
        _importlib.import_module("primcache.ops")
    # Bound here once, so that later reads of `primcache.softmax` cost no call.
    value = globals()[name] = _load(name)
    return value
