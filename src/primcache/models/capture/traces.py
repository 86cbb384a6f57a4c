"""Runs a block by a trace whose guards hold, makes one if none does, or else says why not."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from primcache.models import backend
from primcache.models.capture import caches
from primcache.models.frozen import FrozenWeight
from primcache.models.layers import transformer
from primcache.models.passes.ledger import now
from primcache.observe.calls import is_library
from primcache.pytorch import compat

Forward = Callable[..., Any]

MOST_TRACES = 24
"""That one block may have run by. Past it, a guard is likely to fail on every call."""
_KEPT_FOR_A_CLASS = 64


class Trace(NamedTuple):
    holds: Callable[[Mapping[str, Any]], bool]
    run: Forward
    methods: Sequence[tuple[type, str, object]]
    """Those of the block's classes that it ran. Dynamo has no guard against a patch of these."""


@dataclass
class Block:
    """What a module has run by. It is kept apart, so that a copy or a pickle has none of it."""

    place: int | None
    traces: Sequence[Trace] = ()
    """The latest to be used comes first. Threads replace the sequence, and never change it."""
    made: int = 0
    why_not: str = ""
    """Why its latest call ran as under plain `optimize`, if it did."""
    since: int = 0
    """When that was, by the ledgers' clock."""
    is_divided: bool = False


@dataclass
class _Class:
    traces: deque[Trace] = field(default_factory=lambda: deque(maxlen=_KEPT_FOR_A_CLASS))
    failures: dict[Hashable, str] = field(default_factory=dict)


blocks: weakref.WeakKeyDictionary[nn.Module, Block] = weakref.WeakKeyDictionary()
_classes: defaultdict[type, _Class] = defaultdict(_Class)


def forget(module: nn.Module) -> None:
    """Gives a block a new start, in which what failed is tried again."""
    blocks.pop(module, None)
    if type(module) in _classes:
        _classes[type(module)].failures.clear()


def _call(forward: Forward, block: nn.Module, positional: Any, named: Any) -> Any:
    return forward(block, *positional, **named)


def capturing(usual: Forward, like: Forward, divide: Callable[[nn.Module], None]) -> Forward:
    """A block's ``forward``, with the signature of `like`. It computes what `usual` does.

    `divide` has the parts of a block captured, where the whole can't be.
    """

    @functools.wraps(like)
    def forward(self: nn.Module, *positional: Any, **named: Any) -> Any:
        if is_dynamo_compiling() or compat.is_traced_by_another():
            return usual(self, *positional, **named)
        block = blocks.get(self) or blocks.setdefault(self, Block(caches.place_of(self)))
        given = {"forward": usual, "block": self, "positional": positional, "named": named}
        arguments = (*positional, *named.values())
        focused = [] if block.place is None else caches.focus(arguments, block.place)
        try:
            found = _first_that_holds(block.traces, given) or _find(self, block, given)
            if not isinstance(found, _Obstacle):
                if not block.traces or block.traces[0] is not found:
                    block.traces = [found, *(it for it in block.traces if it is not found)]
                block.why_not = ""
                return found.run(usual, self, positional, named)
        finally:
            caches.unfocus(focused)
        block.why_not, block.since = found.reason, now()
        if found.spares_parts and not block.is_divided:
            block.is_divided = True
            divide(self)
        result = usual(self, *positional, **named)
        if found.kind:  # only now is it sure that the fault was not the caller's
            _classes[type(self)].failures[found.kind] = found.reason
        return result

    return forward


@dataclass
class _Obstacle:
    reason: str
    spares_parts: bool = False
    kind: Hashable = None
    """Of the calls for which a trace would fail in the same way."""


def _first_that_holds(traces: Sequence[Trace], given: Mapping[str, Any]) -> Trace | None:
    for trace in () if compat.has_global_hooks() else traces:  # no guard sees those
        if trace.holds(given):
            for kind, name, method in trace.methods:
                if getattr(kind, name, None) is not method:
                    break
            else:
                return trace
    return None


def _find(module: nn.Module, block: Block, given: Mapping[str, Any]) -> Trace | _Obstacle:
    arguments = [*given["positional"], *given["named"].values()]
    if obstacle := _obstacle(module, arguments):
        return obstacle
    known = _classes[type(module)]
    if trace := _first_that_holds(tuple(known.traces), given):
        return trace
    flags = (it for inner in module.modules() for it in vars(inner).values() if type(it) is bool)
    kind = (*map(type, module.modules()), *flags, *given["named"], *map(_kind_of, arguments))
    if reason := known.failures.get(kind):
        return _Obstacle(reason, spares_parts=True)
    if len(block.traces) >= MOST_TRACES:
        return _Obstacle(
            f"the guards of its {len(block.traces)} traces all failed", spares_parts=True
        )
    try:
        # This brings in all of Dynamo, which plain `optimize` has no use for.
        from primcache.pytorch import compat_dynamo
    except ImportError as error:
        return _Obstacle(f"torch {torch.__version__} lacks what capture needs: {error}")
    with compat_dynamo.lock:
        if trace := _first_that_holds(tuple(known.traces), given):  # another thread was faster
            return trace
        try:
            holds, run, inlined = compat_dynamo.trace(
                _call, dict(given), backend.lower, caches.OPEN_NUMBERS, FrozenWeight
            )
        except Exception as error:  # whatever Dynamo can't follow, eager still can
            return _Obstacle(_describe(error), spares_parts=True, kind=kind)
        trace = Trace(holds, run, _methods_among(inlined, module))
        block.made += 1
        known.traces.appendleft(trace)
    return trace


def _methods_among(codes: Collection[CodeType], block: nn.Module) -> list[tuple[type, str, object]]:
    kinds = {getattr(it, "_primcache_original", type(it)) for it in block.modules()}
    return [
        (kind, name, getattr(kind, name))
        for kind in kinds
        for name in {
            name
            for base in kind.__mro__[: kind.__mro__.index(nn.Module)]
            for name, member in vars(base).items()
            if isinstance(member, FunctionType | staticmethod | property)
            and (name == "forward" or _code_of(member) in codes)
        }
    ]


def _code_of(member: Any) -> CodeType | None:
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    return getattr(function, "__code__", None)


def _kind_of(argument: object) -> object:
    return (argument.dtype, argument.dim()) if isinstance(argument, Tensor) else type(argument)


def _obstacle(module: nn.Module, arguments: Sequence[Any]) -> _Obstacle | None:
    if torch.is_grad_enabled():
        tensors = (*_tensors_in(arguments), *module.parameters())
        if any(tensor.requires_grad for tensor in tensors):
            return _Obstacle("the call needed gradients")
    if compat.is_transforming() or compat.is_in_forward_ad() or compat.has_function_mode():
        return _Obstacle("a transform or a mode of torch's was active")
    if compat.has_global_hooks():
        return _Obstacle("a hook on all modules was registered")
    for name, inner in module.named_modules():
        if name and compat.has_forward_hooks(inner) and not compat.has_only_weight_norm(inner):
            return _Obstacle(f"its {name} has a hook", spares_parts=True)
        if transformer.skips_padding(inner):
            return _Obstacle(f"its {name} skips padding only in eager", spares_parts=True)
        if transformer.is_recast(inner):
            return _Obstacle("a trace doesn't follow autocast into torch's attention")
    return None


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)


def _describe(error: Exception) -> str:
    frames = [it for it in getattr(error, "real_stack", None) or () if not is_library(it.filename)]
    site = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Dynamo can't trace it{site}: {cause}"
