"""Lets blocks that differ only in their place in a transformers cache share a trace.

A block reads ``cache.layers[self.layer_idx]``. For a list, Dynamo must guard on that very index.
For a `Focus`, it guards only that the two indices are equal.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

OPEN_NUMBERS = r".*\.layer_idx$"
"""The pattern of the attributes that a trace leaves open."""

_CACHE_MODULE = "transformers.cache_utils"


class Focus:
    """Behaves as a list or a dictionary, whose item at `layer_idx` is also at hand as `own`."""

    def __init__(self, whole: Any, layer_idx: int, own: Any) -> None:
        self.whole, self.layer_idx, self.own, self.length = whole, layer_idx, own, len(whole)

    def __getitem__(self, index: Any) -> Any:
        return self.own if index == self.layer_idx else self.whole[index]

    def get(self, index: Any, default: Any = None) -> Any:
        return self.own if index == self.layer_idx else self.whole.get(index, default)

    def __setitem__(self, index: Any, item: Any) -> None:
        if index == self.layer_idx:
            self.own = item
        else:
            self.whole[index] = item

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        yield from self.whole


Focused = list[tuple[Any, str, Focus]]


def place_of(block: nn.Module) -> int | None:
    """A block's index in a cache. A wrong one would cost a trace, and change no result."""
    places = (vars(module).get("layer_idx") for module in block.modules())
    return next((place for place in places if type(place) is int and place >= 0), None)


def focus(arguments: Iterable[Any], place: int) -> Focused:
    """Changes the caches among a call's arguments, until `unfocus`."""
    focused: Focused = []
    for argument in arguments:
        if type(argument).__module__ == _CACHE_MODULE:
            _focus(argument, place, focused)
    return focused


def _focus(cache: Any, place: int, focused: Focused) -> None:
    members = vars(cache)
    if type(layers := members.get("layers")) is list:
        # As its own `update` would.
        while len(layers) <= place and (kind := members.get("layer_class_to_replicate")):
            layers.append(kind())
        if place < len(layers):
            cache.layers = Focus(layers, place, layers[place])
            focused.append((cache, "layers", cache.layers))
    elif type(updated := members.get("is_updated")) is dict:
        cache.is_updated = Focus(updated, place, updated.get(place))
        focused.append((cache, "is_updated", cache.is_updated))
        _focus(cache.self_attention_cache, place, focused)
        _focus(cache.cross_attention_cache, place, focused)


def unfocus(focused: Focused) -> None:
    for cache, name, focus in focused:
        setattr(cache, name, focus.whole)
        if focus.own is not None:
            focus.whole[focus.layer_idx] = focus.own
