"""The classes that `optimize` gives to the modules that it takes.

A taken module keeps its identity and all its state. Only its class changes, to a subclass of the
same name whose ``forward`` calls primcache. So it is with a module that has a role in `padding`,
and with a block that is captured.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.nn.utils import parametrize

from primcache.models import hugging_face
from primcache.models.capture import blocks, traces
from primcache.models.frozen import FrozenWeight, contents_of, refuse_gradient
from primcache.models.layers import (
    CHECKS,
    FORWARDS,
    TAKE_ANY_CALL,
    TRACED,
    weight_norm,
)
from primcache.models.padding import skipping
from primcache.models.read_only import StateValue
from primcache.models.recognition import (
    ATTENTION,
    folds_weight_norm,
    has_known_forward,
    is_known,
    known_base,
    original_of,
    storage_of,
)
from primcache.pytorch.compat import (
    count_dispatch_modes,
    hiding_parameters,
    is_jit_tracing,
)
from primcache.pytorch.fallback import needs_gradient
from primcache.pytorch.packing import Precision

_FORMAT_VERSIONS = (1, 2, 3)
"""The first has no `_Options`, the second all but the last, and the third all."""


class _Options(NamedTuple):
    precision: Precision | None = None
    is_frozen: bool = False
    role: str | None = None
    is_block: bool = False


class Optimized:
    """The mark of a taken module, and its pickled form."""

    _primcache_original: type[nn.Module]
    _primcache_precision: Precision | None
    _primcache_is_frozen: bool
    _primcache_role: str | None
    _primcache_is_block: bool

    def __init_subclass__(cls, **named: Any) -> None:
        """The original's own would take this class for a new kind of module, and register it."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[attr-defined, unused-ignore]
        original, options = self._primcache_original, _options_of(self)
        if options.is_block:
            return _unpickle, (3, original, *options), state
        return _unpickle, (2, original, *options[:3]) if any(options) else (1, original), state

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Whoever saves a state dictionary needs memory behind its tensors."""
        super()._save_to_state_dict(state, prefix, keep_vars)  # type: ignore[misc]
        own = self.named_parameters(recurse=False)  # type: ignore[attr-defined]
        for key in () if keep_vars else (prefix + name for name, _ in own):
            if contents := contents_of(state.get(key)):
                state[key] = StateValue(contents.values())

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], *rest: Any, **named: Any) -> Any:
        """Casts and moves come through here. A refusal would leave the model half converted."""
        own = self.named_parameters(recurse=False, remove_duplicate=False)
        frozen = {name: weight for name, weight in own if contents_of(weight)}
        for weight in set(frozen.values()):
            with torch.no_grad():
                weight.convert(fn(weight))
        with hiding_parameters(self, list(frozen)):
            return super()._apply(fn, *rest, **named)  # type: ignore[misc]


def take(module: nn.Module, precision: Precision | None, is_frozen: bool = False) -> None:
    """Gives a module, taken before or not, the class for these options."""
    precision = precision if is_frozen or storage_of(module) else None
    options = _options_of(module)._replace(precision=precision, is_frozen=is_frozen)
    _change_class(module, _optimized_class(original_of(module), options))


def _options_of(module: object) -> _Options:
    if not isinstance(module, Optimized):
        return _Options()
    return _Options._make(getattr(module, f"_primcache_{name}") for name in _Options._fields)


def role_of(module: nn.Module) -> str | None:
    return _options_of(module).role


def is_block(module: nn.Module) -> bool:
    return _options_of(module).is_block


def give_role(module: nn.Module, role: str | None) -> None:
    """Changes what a module does about padding, and nothing else."""
    _change(module, _options_of(module)._replace(role=role))


def set_block(module: nn.Module, is_block: bool) -> None:
    """Changes whether a module is captured, and nothing else."""
    _change(module, _options_of(module)._replace(is_block=is_block))
    traces.forget(module)


def _divide(block: nn.Module) -> None:
    for part in blocks.parts_of(block):
        if isinstance(part, Optimized) or not is_known(part):
            _change(part, _options_of(part)._replace(is_block=True))


def _change(module: nn.Module, options: _Options) -> None:
    if options != _options_of(module):
        original, is_plain = original_of(module), not (any(options) or is_known(module))
        _change_class(module, original if is_plain else _optimized_class(original, options))


def release(module: nn.Module) -> None:
    """Gives a module its own class back."""
    _change_class(module, original_of(module))
    traces.forget(module)


def _change_class(module: nn.Module, cls: Any) -> None:
    if parametrize.is_parametrized(module):
        # That has a class on top, which copies share, and goes back to the one below when removed.
        cls = type(type(module).__name__, (cls,), dict(vars(type(module))))
    module.__class__ = cls
    weight_norm.adapt_hook(module, issubclass(cls, Optimized) and folds_weight_norm(module))


@functools.cache
def _optimized_class(original: Any, options: _Options) -> Any:
    members = {
        **{f"_primcache_{name}": value for name, value in options._asdict().items()},
        "_primcache_original": original,
        "__module__": original.__module__,
        "__doc__": original.__doc__,
    }
    base = known_base(original)
    if base == ATTENTION:
        members |= hugging_face.MEMBERS
    elif base:
        members["forward"] = _forward(original, base, options.precision, options.is_frozen)

    def wrap(name: str, wrapper: Callable[..., Any]) -> None:
        def inherited(self: nn.Module, *positional: Any, **named: Any) -> Any:
            return getattr(original, name)(self, *positional, **named)

        members[name] = wrapper(members.get(name, inherited), getattr(original, name))

    if options.is_block:
        wrap("forward", functools.partial(traces.capturing, divide=_divide))
    if options.role:
        wrap(skipping.METHODS[options.role], functools.partial(skipping.in_role, options.role))
    return type(original.__name__, (Optimized, original), members)


def _forward(original: Any, base: str, precision: Precision | None, is_frozen: bool) -> Any:
    through_primcache, is_intact, known_forward = FORWARDS[base], CHECKS[base], original.forward
    input_name, takes_any_call = known_forward.__code__.co_varnames[1], base in TAKE_ANY_CALL
    traced = TRACED.get(base) if precision or is_frozen or takes_any_call else None

    # The original's signature, since some callers pass the input by its name.
    @functools.wraps(known_forward)
    def forward(self: nn.Module, *positional: Any, **named: Any) -> Any:
        # Dynamo guards on every name that this branch reads, for each module.
        if is_dynamo_compiling():
            if traced is None or is_exporting() or original.forward is not known_forward:
                return original.forward(self, *positional, **named)
            if takes_any_call:
                return traced(self, *positional, **named)
            given = (*positional, *named.values()) if named else positional
            if len(given) == 1 and _is_inference(self, given[0]):
                return traced(self, given[0])
            return original.forward(self, *positional, **named)
        # Any other tracer gets torch's own operators.
        if is_jit_tracing() or count_dispatch_modes():
            return original.forward(self, *positional, **named)
        if takes_any_call and original.forward is known_forward:
            return through_primcache(self, *positional, **named)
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

    if takes_any_call:
        # Dynamo gives up on an LSTM, and from then on skips that code for whichever class has it.
        forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined, unused-ignore]
    return forward


def _is_inference(module: Any, input: object) -> bool:
    """Whether a call takes a plain tensor, and needs no gradient."""
    is_differentiated = is_grad_enabled() and needs_gradient((input, module.weight, module.bias))
    if is_differentiated and type(module.weight) is FrozenWeight:
        refuse_gradient()
    return not is_differentiated and type(input) in (Tensor, nn.Parameter)


def _unpickle(version: int, original: Any, *stored: Any) -> Any:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version not in _FORMAT_VERSIONS:
        raise ValueError(
            f"expected an optimised module of format 1 to 3, got format {version}: "
            "upgrade primcache to read it"
        )
    # The class may have changed since, or have been taken by a release that went by its name.
    options = _Options(*stored)
    is_wrapped = any(options[1:]) and not known_base(original)
    is_taken = has_known_forward(original) or is_wrapped
    return object.__new__(_optimized_class(original, options) if is_taken else original)
