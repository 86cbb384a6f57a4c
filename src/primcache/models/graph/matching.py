"""Patterns, which are written like the formulas that they match, and their matcher."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls, example

Bound = dict[str, Any]
"""What each named part of a pattern has matched."""

_EITHER = "either"
_ALL = slice(None)


@dataclass(frozen=True)
class Pattern:
    """A call of `head` on `parts`, or anything if it has no head. A part may be a constant."""

    head: object = None
    """A name as `nodes.calls` takes it, one of `_READERS`, or a layer's function."""
    parts: tuple[Any, ...] = ()
    name: str = ""
    """Parts of one name must match the same value."""
    test: Callable[[Any], object] | None = None

    def named(self, name: str) -> Pattern:
        return replace(self, name=name)

    def __or__(self, other: object) -> Pattern:
        return call(_EITHER, self, other)

    def __add__(self, other: object) -> Pattern:
        return call("add", self, other)

    def __sub__(self, other: object) -> Pattern:
        return call("sub", self, other)

    def __mul__(self, other: object) -> Pattern:
        return call("mul", self, other)

    def __truediv__(self, other: object) -> Pattern:
        return call("truediv", self, other) | call("div", self, other)

    def __pow__(self, other: object) -> Pattern:
        return call("pow", self, other)

    def __neg__(self) -> Pattern:
        return call("neg", self)

    # Sums and products match in both orders.
    __radd__, __rmul__ = __add__, __mul__


def call(head: object, *parts: object) -> Pattern:
    return Pattern(head, parts)


def value(name: str = "", test: Callable[[Any], object] | None = None) -> Pattern:
    return Pattern(name=name, test=test)


def matches(given: Any, pattern: Any, bound: Bound) -> Iterator[Bound]:
    """`bound` with the pattern's names added, for each way in which it matches."""
    if not isinstance(pattern, Pattern):
        if _is_constant(given, pattern):
            yield bound
        return
    if pattern.test and not pattern.test(given):
        return
    if pattern.name:
        if bound.get(pattern.name, given) != given:
            return
        bound = {**bound, pattern.name: given}
    if pattern.head is None:
        yield bound
    elif pattern.head == _EITHER:
        for choice in pattern.parts:
            yield from matches(given, choice, bound)
    elif isinstance(given, Node):
        arguments = _arguments(given, pattern.head)
        if arguments is not None and len(arguments) == len(pattern.parts):
            yield from _match_all(arguments, pattern.parts, bound)
            if pattern.head in ("add", "mul"):
                yield from _match_all(arguments[::-1], pattern.parts, bound)


def _match_all(given: Sequence[Any], patterns: Sequence[Any], bound: Bound) -> Iterator[Bound]:
    if not patterns:
        yield bound
        return
    for more in matches(given[0], patterns[0], bound):
        yield from _match_all(given[1:], patterns[1:], more)


def _is_constant(given: Any, wanted: Any) -> bool:
    if type(wanted) in (int, float):
        return type(given) in (int, float) and math.isclose(given, wanted, rel_tol=1e-9)
    return type(given) is type(wanted) and given == wanted


def _arguments(node: Node, head: object) -> Sequence[Any] | None:
    if head in _READERS:
        return _READERS[head](node)
    is_called = calls(node, head) if isinstance(head, str) else node.target is head
    # The functions of torch.nn.functional pass on their inplace=False.
    return node.args if is_called and node.kwargs in ({}, {"inplace": False}) else None


def _cast(node: Node) -> Sequence[Any] | None:
    return node.args[:1] if nodes.is_cast(node) else None


def _mean(node: Node) -> Sequence[Any] | None:
    """The input, and the dimensions that are kept with size 1, counted from the end."""
    bound = nodes.bind(node, "input", "dim", keepdim=False) if calls(node, "mean") else None
    if not bound or bound["keepdim"] is not True or not (rank := nodes.rank(node)):
        return None
    dims = bound["dim"] if isinstance(bound["dim"], list | tuple) else [bound["dim"]]
    if not all(type(dim) is int for dim in dims):
        return None
    return bound["input"], tuple(sorted(dim % rank - rank for dim in dims))


def _joined_features(node: Node) -> Sequence[Any] | None:
    """The tensors that are concatenated along their last dimension."""
    bound = nodes.bind(node, "tensors", dim=0) if calls(node, "cat") else None
    if not bound or not isinstance(bound["tensors"], list | tuple):
        return None
    return bound["tensors"] if bound["dim"] in (-1, example(node).dim() - 1) else None


def _features(node: Node) -> Sequence[Any] | None:
    """The x, start and stop of ``x[..., start:stop]``."""
    if not calls(node, "getitem") or not (rank := nodes.rank(node.args[0])):
        return None
    index: Any = node.args[1]
    if type(index) is not tuple or index[:-1] not in ((...,), (_ALL,) * (rank - 1)):
        return None
    if not index or type(index[-1]) is not slice or index[-1].step is not None:
        return None
    return node.args[0], index[-1].start or 0, index[-1].stop


def _unsqueeze(node: Node) -> Sequence[Any] | None:
    """Also as ``x[:, :, None]``."""
    if calls(node, "unsqueeze") and not node.kwargs:
        return node.args
    index: Any = node.args[1] if calls(node, "getitem") else None
    if type(index) is tuple and [each for each in index if each != _ALL] == [None]:
        return node.args[0], index.index(None)
    return None


def _reshaped(name: str) -> Callable[[Node], Sequence[Any] | None]:
    """Without the sizes, which the node's example has however they are spelled."""
    return lambda node: node.args[:1] if calls(node, name) else None


_READERS: dict[object, Callable[[Node], Sequence[Any] | None]] = {
    "cast": _cast,
    "mean": _mean,
    "joined_features": _joined_features,
    "features": _features,
    "unsqueeze": _unsqueeze,
    "expand": _reshaped("expand"),
    "reshape": _reshaped("reshape"),
}
"""For the heads that have many spellings, a node's arguments in one form."""
