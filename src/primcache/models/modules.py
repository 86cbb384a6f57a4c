"""Which modules `optimize` takes, and the classes that it gives them.

A taken module keeps its identity and all its state. Only its class changes, to a subclass of the
same name whose ``forward`` calls primcache.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from primcache.models import registry
from primcache.models.layers import FORWARDS
from primcache.models.layers.layer import Forward
from primcache.pytorch.compat import count_dispatch_modes, is_jit_tracing

_FORMAT_VERSION = 1


class Optimized:
    """The mark of a taken module, and its pickled form."""

    _primcache_original: type[nn.Module]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[attr-defined, unused-ignore]
        return _unpickle, (_FORMAT_VERSION, self._primcache_original), state


def _known_base(cls: type) -> tuple[Any, Forward] | None:
    for base in cls.__mro__:
        forward = FORWARDS.get(f"{base.__module__}.{base.__name__}")
        if forward and not issubclass(base, Optimized) and "forward" in vars(base):
            return base, forward
    return None


def optimized_class(original: Any) -> Any:
    registry.watch_optimizers()
    return _subclass(original)


@functools.cache
def _subclass(original: Any) -> Any:
    known = _known_base(original)
    assert known is not None
    through_primcache = known[1]

    # The original's signature, since some callers pass the input by its name.
    @functools.wraps(original.forward)
    def forward(self: nn.Module, *positional: Any, **named: Any) -> Any:
        # A tracer gets torch's own operators, and so does anything but a single plain tensor.
        if is_dynamo_compiling() or is_jit_tracing() or count_dispatch_modes():
            return original.forward(self, *positional, **named)
        given = (*positional, *named.values()) if named else positional
        if len(given) != 1 or type(given[0]) not in (Tensor, nn.Parameter):
            return original.forward(self, *positional, **named)
        return through_primcache(self, given[0])

    members = {
        "forward": forward,
        "_primcache_original": original,
        "__module__": original.__module__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (Optimized, original), members)


def is_known(module: nn.Module) -> bool:
    return _known_base(type(module)) is not None


def obstacle(module: nn.Module, parent: nn.Module | None) -> str | None:
    """Why a module of a known kind can't be taken, if it can't."""
    known = _known_base(type(module))
    assert known is not None
    cls = module._primcache_original if isinstance(module, Optimized) else type(module)
    methods = [name for name in ("forward", "_conv_forward") if hasattr(known[0], name)]
    if any(
        name in vars(module) or getattr(cls, name) is not getattr(known[0], name)
        for name in methods
    ):
        return "it has its own forward"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy and has not run yet"
    if parametrize.is_parametrized(module):
        return "its weight is computed by a parametrization"
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight and never calls it"
    return None


def _unpickle(version: int, original: type[nn.Module]) -> Any:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"expected an optimised module of format {_FORMAT_VERSION}, got format {version}: "
            "upgrade primcache to read it"
        )
    return object.__new__(optimized_class(original) if _known_base(original) else original)
