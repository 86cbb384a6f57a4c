"""PyTorch CPU tensors through oneDNN, with a primitive cache that explains every miss."""

import lazy_loader

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    # Bound here once, so that later reads of `primcache.softmax` cost no call.
    value = globals()[name] = _load(name)
    return value
