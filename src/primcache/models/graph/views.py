"""Reads a graph's views, so that a program can take them of tensors in any layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from primcache.core.front import MOST_LOOPS
from primcache.core.program import NOTHING, Kind
from primcache.models.graph import nodes
from primcache.models.graph.nodes import SPLITS, calls, example

_RESHAPINGS = (
    *("view", "view_as", "reshape", "reshape_as"),
    *("flatten", "unflatten", "squeeze", "unsqueeze"),
)


class View(NamedTuple):
    """The fields are those of `program.Value`, but `starts` are the graph's own numbers."""

    kind: Kind
    base: Node
    dims: Sequence[int] = ()
    steps: Sequence[int] = ()
    starts: Sequence[Any] = ()


def view_of(node: Node) -> View | None:
    """None for a node that is no view, or whose indices can't be told from the graph."""
    base: Any = node.args[0] if node.args else None
    if not (isinstance(base, Node) and nodes.is_tensor(node)) or example(node).dim() > MOST_LOOPS:
        return None
    if calls(node, "getitem") and is_split(base):
        return _part(base, node.args[1])
    if not nodes.is_strided(base) or example(base).dtype != example(node).dtype:
        return None
    if calls(node, *_RESHAPINGS):
        return View(Kind.RESHAPING, base)
    if calls(node, "contiguous"):
        return None if node.kwargs or node.args[1:] else View(Kind.CONTIGUOUS, base)
    rank = example(base).dim()
    dims = list(range(rank))
    if calls(node, "expand", "expand_as"):
        dims = [NOTHING] * (example(node).dim() - rank) + dims
        return View(Kind.ARRANGEMENT, base, dims, [1] * len(dims), [0] * rank)
    if any(map(nodes.is_tensor, node.all_input_nodes[1:])):
        return None
    if calls(node, "narrow"):
        bound = _values(nodes.bind(node, "input", "dim", "start", "length"))
        if not (bound and type(bound["dim"]) is int):
            return None
        return _indexed(base, [*[slice(None)] * (bound["dim"] % rank), slice(bound["start"], None)])
    if node.kwargs:
        return None
    rest = _values(node.args[1:])
    if calls(node, "getitem"):
        return _indexed(base, rest[0] if type(rest[0]) is tuple else rest)
    if calls(node, "transpose") and rank and _are_ints(rest):
        dims[rest[0]], dims[rest[1]] = dims[rest[1]], dims[rest[0]]
    elif calls(node, "permute") and _are_ints(order := _unwrapped(rest)):
        dims = [dim % rank for dim in order]
    else:
        return None
    return View(Kind.ARRANGEMENT, base, dims, [1] * len(dims), [0] * rank)


def is_split(node: Node) -> bool:
    """Whether it gives several views, each of which `view_of` takes from a ``getitem``."""
    if not (calls(node, *SPLITS) and node.args and nodes.is_strided(node.args[0])):
        return False
    picks = all(calls(user, "getitem") and type(user.args[1]) is int for user in node.users)
    return picks and not any(map(nodes.is_tensor, node.all_input_nodes[1:])) and _dim(node) >= 0


def _dim(split: Node) -> int:
    position = 1 if calls(split, "unbind") else 2
    dim = split.args[position] if len(split.args) > position else split.kwargs.get("dim", 0)
    return dim % int(example(split.args[0]).dim()) if type(dim) is int else NOTHING


def _part(split: Node, index: Any) -> View:
    base: Any = split.args[0]
    parts, dim, rank = example(split), _dim(split), example(base).dim()
    dims, starts, earlier = list(range(rank)), [0] * rank, parts[: index % len(parts)]
    if calls(split, "unbind"):
        starts[dims.pop(dim)] = len(earlier)
    else:
        starts[dim] = sum(part.shape[dim] for part in earlier)
    return View(Kind.ARRANGEMENT, base, dims, [1] * len(dims), starts)


def _indexed(base: Node, indices: Sequence[Any]) -> View | None:
    shape = example(base).shape
    dims: list[int] = []
    steps: list[int] = []
    starts: list[Any] = []
    skipped = len(shape) - sum(index is not None and index is not ... for index in indices)
    has_ellipsis = any(index is ... for index in indices)
    for given in indices if has_ellipsis else (*indices, ...):
        for index in [slice(None)] * skipped if given is ... else [given]:
            if index is None:
                dims.append(NOTHING)
                steps.append(1)
                continue
            first = index
            if type(index) is slice:
                first = 0 if index.start is None else index.start
                dims.append(len(starts))
                steps.append(1 if index.step is None else index.step)
            if len(starts) == len(shape) or (start := _start(first, shape[len(starts)])) is None:
                return None
            starts.append(start)
    return View(Kind.ARRANGEMENT, base, dims, steps, starts) if _are_ints(steps) else None


def _start(index: Any, size: Any) -> Any:
    # This brings in sympy, which `optimize` has no use for.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if type(index) not in (int, torch.SymInt):
        return None
    if statically_known_true(index >= 0):
        return index
    return torch.sym_max(size + index, 0) if statically_known_true(index < 0) else None


def _values(arguments: Any) -> Any:
    return map_arg(arguments, example)


def _unwrapped(arguments: Sequence[Any]) -> Any:
    return arguments[0] if arguments and isinstance(arguments[0], list | tuple) else arguments


def _are_ints(values: Sequence[object]) -> bool:
    return all(type(value) is int for value in values)
