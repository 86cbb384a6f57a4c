"""Which modules `optimize` can take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from primcache.models import hugging_face
from primcache.models.layers import (
    CHECKS,
    FORWARDS,
    RECOGNISERS,
    STORAGES,
    transposed,
    weight_norm,
)
from primcache.models.layers.layer import defined_as
from primcache.models.weights.registry import Derivation

ATTENTION = "transformers' attention"


def is_taken(cls: type) -> bool:
    """Whether a class is one of those that `modules` makes."""
    return hasattr(cls, "_primcache_original")


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    """Each module under each of its names, with its parent there."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    named = dict(model.named_modules(remove_duplicate=False))
    for name, module in named.items():
        yield name, module, named[name.rpartition(".")[0]] if name else None


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def original_of(module: nn.Module) -> Any:
    if is_taken(type(module)):
        return module._primcache_original
    return parametrize.type_before_parametrizations(module)


def known_base(cls: type) -> str | None:
    """The class among `FORWARDS` that this one is or derives from, or what it is known to do."""
    bases = getattr(cls, "_primcache_original", cls).__mro__
    if name := next((name for name in map(_full_name, bases) if name in FORWARDS), None):
        return name
    if hugging_face.is_attention(bases[0]):
        return ATTENTION
    return next((name for name, recognises in RECOGNISERS.items() if recognises(bases[0])), None)


def has_known_forward(cls: Any) -> bool:
    base = known_base(cls)
    if base == ATTENTION or base in RECOGNISERS:
        return True
    return base is not None and defined_as(cls.forward) == f"{base}.forward"


def can_take_class(cls: type) -> bool:
    """Whether nothing about a class keeps `optimize` from taking its modules."""
    return has_known_forward(cls) and cls.__module__ != parametrize.__name__


def storage_of(module: nn.Module) -> Derivation | None:
    """How a module's weight is stored, if it is one that gets packed."""
    return STORAGES.get(known_base(type(module)) or "")


def folds_weight_norm(module: nn.Module) -> bool:
    """Whether a module's weight is packed from the parts of a weight norm, if it has one."""
    return bool(storage_of(module)) or known_base(type(module)) in transposed.MODULES


def is_known(module: nn.Module) -> bool:
    return known_base(type(module)) is not None


def is_attention(module: nn.Module) -> bool:
    return known_base(type(module)) == ATTENTION


def namesake(module: nn.Module) -> str | None:
    """The full name of a module's class, if that has nothing but its name from a known one."""
    cls = type(module)
    is_named_alike = any(name.endswith(f".{cls.__name__}") for name in FORWARDS)
    return _full_name(cls) if is_named_alike and not is_known(module) else None


def obstacle(module: nn.Module, parent: nn.Module | None) -> str | None:
    """Why a module of a known kind can't be taken, if it can't."""
    cls = original_of(module)
    base = known_base(cls)
    assert base is not None
    if "forward" in vars(module):
        return "it has its own forward"
    if base == ATTENTION:
        return hugging_face.obstacle(module)
    if not has_known_forward(cls):
        return f"its class, {_full_name(cls)}, has its own forward"
    if (is_intact := CHECKS[base]) and not is_intact(module):
        return "a function that its forward calls has been replaced"
    if isinstance(module, LazyModuleMixin):
        return "it is lazy and has not run yet"
    if parametrize.is_parametrized(module) and not (
        folds_weight_norm(module) and weight_norm.parts_of(module)
    ):
        return "its weight is computed by a parametrization"
    if isinstance(parent, nn.MultiheadAttention) and obstacle(parent, None):
        return "MultiheadAttention reads its weight and never calls it"
    return None
