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
from primcache.models.layers import CHECKS, FORWARDS
from primcache.models.layers.layer import defined_as
from primcache.pytorch.compat import count_dispatch_modes, is_jit_tracing

_FORMAT_VERSION = 1


class Optimized:
    """The mark of a taken module, and its pickled form."""

    _primcache_original: type[nn.Module]

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[attr-defined, unused-ignore]
        return _unpickle, (_FORMAT_VERSION, self._primcache_original), state


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _known_base(cls: type) -> str | None:
    """The full name of the class among `FORWARDS` that this one is or derives from."""
    names = (_full_name(base) for base in cls.__mro__ if not issubclass(base, Optimized))
    return next((name for name in names if name in FORWARDS), None)


def _has_known_forward(cls: Any) -> bool:
    base = _known_base(cls)
    return base is not None and defined_as(cls.forward) == f"{base}.forward"


def optimized_class(original: Any) -> Any:
    registry.watch_optimizers()
    return _subclass(original)


@functools.cache
def _subclass(original: Any) -> Any:
    base = _known_base(original)
    assert base is not None
    through_primcache, is_intact, known_forward = FORWARDS[base], CHECKS[base], original.forward
    input_name = known_forward.__code__.co_varnames[1]

    # The original's signature, since some callers pass the input by its name.
    @functools.wraps(known_forward)
    def forward(self: nn.Module, *positional: Any, **named: Any) -> Any:
        # A tracer gets torch's own operators.
        if is_dynamo_compiling() or is_jit_tracing() or count_dispatch_modes():
            return original.forward(self, *positional, **named)
        given = (*positional, *named.values()) if named else positional
        if (
            len(given) == 1
            and type(given[0]) in (Tensor, nn.Parameter)
            and (positional or input_name in named)
            # The class or the module may have been patched since it was taken.
            and original.forward is known_forward
            and (is_intact is None or is_intact(self))
        ):
            return through_primcache(self, given[0])
        return original.forward(self, *positional, **named)

    members = {
        "forward": forward,
        "_primcache_original": original,
        "__module__": original.__module__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (Optimized, original), members)


def is_known(module: nn.Module) -> bool:
    return _known_base(type(module)) is not None


def namesake(module: nn.Module) -> str | None:
    """The full name of a module's class, if that has nothing but its name from a known one."""
    cls = type(module)
    is_named_alike = any(name.endswith(f".{cls.__name__}") for name in FORWARDS)
    return _full_name(cls) if is_named_alike and not is_known(module) else None


def obstacle(module: nn.Module, parent: nn.Module | None) -> str | None:
    """Why a module of a known kind can't be taken, if it can't."""
    cls = module._primcache_original if isinstance(module, Optimized) else type(module)
    base = _known_base(cls)
    assert base is not None
    if "forward" in vars(module):
        return "it has its own forward"
    if not _has_known_forward(cls):
        return f"its class, {_full_name(cls)}, has its own forward"
    if (is_intact := CHECKS[base]) and not is_intact(module):
        return "a function that its forward calls has been replaced"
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
    # The class may have changed since, or have been taken by a release that went by its name.
    return object.__new__(optimized_class(original) if _has_known_forward(original) else original)
