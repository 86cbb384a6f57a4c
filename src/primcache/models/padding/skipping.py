"""Skips padded positions while a model runs.

A *stack* is the model that takes the ``attention_mask``. For the length of its call, each of its
*row-wise* parts computes the kept rows alone, and hands back a tensor of the usual shape. A *head*
is a model around a stack, which may read padded positions for a loss.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from primcache.pytorch import compat

HEAD, STACK, ROWS, FEED_FORWARD = "head", "stack", "rows", "feed_forward"
ENCODER = "encoder"
"""A stack that is known not to generate, so that nothing needs its last position."""
METHODS = dict.fromkeys((HEAD, STACK, ENCODER, ROWS), "forward")
METHODS[FEED_FORWARD] = "feed_forward_chunk"
"""For each role that a module can have, the method that changes. Pickles hold these roles."""

_INPUTS = "input_ids", "inputs_embeds"
_PER_POSITION = {*_INPUTS, "attention_mask", "token_type_ids", "position_ids", "cache_position"}
_CACHES = "cache", "past_key_values"
_FOR_A_DECODER = {f"decoder_{name}" for name in _PER_POSITION}


torch.library.define("primcache::mark_rows", "(Tensor rows, Tensor kept) -> ()")
torch.library.impl("primcache::mark_rows", "default", lambda rows, kept: None)
torch.library.register_fake("primcache::mark_rows", lambda rows, kept: None)
MARK_ROWS = torch.ops.primcache.mark_rows.default
"""Tells the backend that a traced tensor has a row for each position, and which of them count."""


class Positions:
    def __init__(self, kept: Tensor) -> None:
        self.kept = kept
        """Booleans, batch by length."""

    @functools.cached_property
    def rows(self) -> Tensor:
        """Where the kept positions are, counted through the batch."""
        return self.kept.flatten().nonzero()[:, 0]

    @functools.cached_property
    def sources(self) -> Tensor:
        """For every position, which of `rows` gives its value.

        Padding copies its own sequence's first row, so that a NaN gets into no other.
        """
        counts = self.kept.sum(1)
        places = (self.kept.flatten().cumsum(0) - 1).view(self.kept.shape)
        return places.where(self.kept, (counts.cumsum(0) - counts)[:, None]).flatten()

    def describe(self, values: Sequence[object]) -> bool:
        """Whether each of these has a row for each position."""
        shape = self.kept.shape
        return bool(values) and all(type(it) is Tensor and it.shape[:-1] == shape for it in values)

    def gather(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)[None]

    def spread(self, gathered: Tensor) -> Tensor:
        return gathered[0].index_select(0, self.sources).view(*self.kept.shape, gathered.shape[-1])


class _Call(threading.local):
    def __init__(self) -> None:
        # Not defaults of the class: Dynamo would guard on their absence, and then set them.
        self.positions: Positions | None = None
        self.is_suspended = False


_call = _Call()


@contextmanager
def suspended() -> Iterator[None]:
    """This thread computes every position meanwhile."""
    before = _call.is_suspended
    try:
        _call.is_suspended = True
        yield
    finally:
        _call.is_suspended = before


@functools.lru_cache(maxsize=256)
def parameters_of(method: Callable[..., Any]) -> list[str]:
    """The names after ``self``. Dynamo can't trace this, so a wrapper asks beforehand."""
    return list(inspect.signature(method).parameters)[1:]


def named_arguments(
    names: Sequence[str], positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(zip(names, positional, strict=False), **named)


def positions_of(stack: nn.Module, role: str, arguments: Mapping[str, Any]) -> Positions | None:
    """What a call must compute, if it has padding and no positions but those of its mask."""
    given = {name: it for name, it in arguments.items() if not isinstance(it, int | None)}
    caches = [given.pop(name) for name in _CACHES if name in given]
    mask, input = given.get("attention_mask"), given.get(_INPUTS[0], given.get(_INPUTS[1]))
    if not (type(mask) is type(input) is Tensor and given.keys() <= _PER_POSITION):
        return None
    if not (mask.is_cpu and mask.dim() == 2 and mask.shape == input.shape[:2] and mask.numel()):
        return None
    if not all(map(_is_empty, caches)):
        return None
    kept = mask != 0
    # Where every key is masked, an added mask hides none of them.
    kept |= ~kept.any(1, keepdim=True)
    if not is_dynamo_compiling() and kept.all():
        return None
    # Whatever the mask says, a pooler reads the first position, and `generate` the last.
    if role == ENCODER or is_dynamo_compiling() or not _is_causal(stack):
        kept[:, 0] = True
    if role != ENCODER:
        kept[:, -1] = True
    return Positions(kept)


def _is_empty(cache: Any) -> bool:
    if not hasattr(cache, "get_seq_length"):
        return False
    length = cache.get_seq_length()
    return not (is_dynamo_compiling() and isinstance(length, Tensor)) and not length


def _is_causal(stack: nn.Module) -> bool:
    return any(vars(module).get("is_causal") for module in stack.modules())


def _may_read_padding(arguments: Mapping[str, Any]) -> bool:
    """Whether a head is given more than text: labels, an answer's span, or positions to pick."""
    tensors = {name for name, it in arguments.items() if isinstance(it, Tensor)}
    return bool(tensors - _PER_POSITION - _FOR_A_DECODER)


def _with(positions: Positions | None, method: Any, /, *positional: Any, **named: Any) -> Any:
    before = _call.positions
    try:
        _call.positions = positions
        return method(*positional, **named)
    finally:
        _call.positions = before


def _is_plain_inference() -> bool:
    if is_dynamo_compiling():
        return not (torch.is_grad_enabled() or torch.compiler.is_exporting())
    is_traced = compat.is_jit_tracing() or compat.count_dispatch_modes() or compat.is_transforming()
    return not (is_traced or torch.is_grad_enabled() or compat.is_in_forward_ad())


def _is_watched(module: nn.Module) -> bool:
    """A hook inside it expects the usual shapes, and dropout would draw other numbers."""
    inner = list(module.modules())[1:]
    return any(compat.has_forward_hooks(it) or it.training for it in inner)


def in_role(role: str, usual: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """The method for a role. It calls `usual`, and has the signature of `like`."""

    names = parameters_of(like)

    def of_head(self: nn.Module, *positional: Any, **named: Any) -> Any:
        if not _may_read_padding(named_arguments(names, positional, named)):
            return usual(self, *positional, **named)
        with suspended():
            return usual(self, *positional, **named)

    def of_stack(self: nn.Module, *positional: Any, **named: Any) -> Any:
        positions = None
        if _is_plain_inference() and not _call.is_suspended:
            positions = positions_of(self, role, named_arguments(names, positional, named))
        return _with(positions, usual, self, *positional, **named)

    def of_rows(self: nn.Module, *positional: Any, **named: Any) -> Any:
        positions = _call.positions
        if positions is None or named or not positions.describe(positional):
            return usual(self, *positional, **named)
        if is_dynamo_compiling():
            for rows in positional:
                MARK_ROWS(rows, positions.kept)
            return usual(self, *positional, **named)
        if _is_watched(self):
            return usual(self, *positional, **named)
        return positions.spread(_with(None, usual, self, *map(positions.gather, positional)))

    methods = {HEAD: of_head, STACK: of_stack, ENCODER: of_stack}
    return functools.wraps(like)(methods.get(role, of_rows))
