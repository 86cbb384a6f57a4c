"""PyTorch CPU tensors through oneDNN, with a primitive cache that explains every miss."""

import importlib as _importlib

import lazy_loader

from primcache import _stored, _transformers
from primcache._version import __version__ as __version__

_stored.register_once_torch_is_imported()
_transformers.register_once_transformers_is_imported()

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # It needs an extra, so it is not in `__all__`, which EAGER_IMPORT and `help` load in full.
    if name == "metrics":
        _stored.load_operators()
        return _importlib.import_module("primcache.metrics")
    if name in __all__ and name not in ("Event", "report"):  # those two need no torch
        _stored.load_operators()
    # Bound here once, so that later reads of `primcache.softmax` cost no call.
    value = globals()[name] = _load(name)
    return value
