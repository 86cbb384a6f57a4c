"""Which modules `optimize` takes, and the classes that it gives them.

A taken module keeps its identity and all its state. Only its class changes, to a subclass of the
same name whose ``forward`` calls primcache.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from primcache.models import registry
from primcache.models.frozen import FrozenWeight, contents_of, refuse_gradient
from primcache.models.layers import CHECKS, FORWARDS, STORAGES
from primcache.models.layers.layer import defined_as
from primcache.models.registry import Derivation
from primcache.pytorch.compat import count_dispatch_modes, is_jit_tracing
from primcache.pytorch.fallback import needs_gradient
from primcache.pytorch.packing import Precision

_FORMAT_VERSIONS = (1, 2)
"""The second also has a precision, and says whether the module is frozen."""


class Optimized:
    """The mark of a taken module, and its pickled form."""

    _primcache_original: type[nn.Module]
    _primcache_precision: Precision | None
    _primcache_is_frozen: bool

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[attr-defined, unused-ignore]
        original, options = (
            self._primcache_original,
            (self._primcache_precision, self._primcache_is_frozen),
        )
        return _unpickle, (2, original, *options) if any(options) else (1, original), state

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Whoever saves a state dictionary needs memory behind its tensors."""
        super()._save_to_state_dict(state, prefix, keep_vars)  # type: ignore[misc]
        if not keep_vars and (contents := contents_of(state.get(f"{prefix}weight"))):
            state[f"{prefix}weight"] = contents.values()


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _known_base(cls: type) -> str | None:
    """The full name of the class among `FORWARDS` that this one is or derives from."""
    names = (_full_name(base) for base in cls.__mro__ if not issubclass(base, Optimized))
    return next((name for name in names if name in FORWARDS), None)


def _has_known_forward(cls: Any) -> bool:
    base = _known_base(cls)
    return base is not None and defined_as(cls.forward) == f"{base}.forward"


def storage_of(module: nn.Module) -> Derivation | None:
    """How a module's weight is stored, if it is one that gets packed."""
    return STORAGES.get(_known_base(type(module)) or "")


def take(module: nn.Module, precision: Precision | None, is_frozen: bool = False) -> None:
    """Gives a module, taken before or not, the class for these options."""
    original: Any = module._primcache_original if isinstance(module, Optimized) else type(module)
    options = (precision, is_frozen) if storage_of(module) else (None, False)
    module.__class__ = _optimized_class(original, *options)


@functools.cache
def _optimized_class(original: Any, precision: Precision | None, is_frozen: bool) -> Any:
    registry.watch_optimizers()
    base = _known_base(original)
    assert base is not None
    through_primcache, is_intact, known_forward = FORWARDS[base], CHECKS[base], original.forward
    input_name = known_forward.__code__.co_varnames[1]

    # The original's signature, since some callers pass the input by its name.
    @functools.wraps(known_forward)
    def forward(self: nn.Module, *positional: Any, **named: Any) -> Any:
        if is_dynamo_compiling():
            is_kept = (precision or is_frozen) and not torch.compiler.is_exporting()
            given = (*positional, *named.values())
            if is_kept and len(given) == 1 and not _needs_plain_weight(self, *given):
                return through_primcache(self, *given)
            return original.forward(self, *positional, **named)
        # Any other tracer gets torch's own operators.
        if is_jit_tracing() or count_dispatch_modes():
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
        "_primcache_precision": precision,
        "_primcache_is_frozen": is_frozen,
        "__module__": original.__module__,
        "__doc__": original.__doc__,
    }
    return type(original.__name__, (Optimized, original), members)


def _needs_plain_weight(module: Any, input: object) -> bool:
    is_differentiated = needs_gradient((input, module.weight, module.bias))
    if is_differentiated and type(module.weight) is FrozenWeight:
        refuse_gradient()
    return is_differentiated or type(input) not in (Tensor, nn.Parameter)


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


def _unpickle(
    version: int,
    original: Any,
    precision: Precision | None = None,
    is_frozen: bool = False,
) -> Any:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version not in _FORMAT_VERSIONS:
        raise ValueError(
            f"expected an optimised module of format 1 or 2, got format {version}: "
            "upgrade primcache to read it"
        )
    # The class may have changed since, or have been taken by a release that went by its name.
    is_taken = _has_known_forward(original)
    return object.__new__(
        _optimized_class(original, precision, is_frozen) if is_taken else original
    )
