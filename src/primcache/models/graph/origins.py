"""Where in a model each node of a compiled graph was written."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from primcache.observe import calls

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_ASSIGNED = re.compile(r"\s+(\w+)(?: ?:[^=]*)? = ")
_NOT_A_NAME = re.compile(r"\[slice\(.*?\)\]|\bgetattr\(|\b[LG]\[|\._modules\b")


class Origin(NamedTuple):
    lines: tuple[tuple[str, int], ...] = ()
    """The stack outside torch and primcache, outermost first."""
    path: tuple[str, ...] = ()
    """The innermost module, as the traced function reaches it. Empty in that function itself."""
    kind: str = ""
    module_id: str = ""

    @property
    def site(self) -> str:
        return "{}:{}".format(*self.lines[-1]) if self.lines else ""


def note_origins(graph: Graph) -> None:
    """A node that takes another's place inherits its ``meta``, and so its origin."""

    @functools.cache  # each block of a model has the same traces
    def lines_of(trace: str) -> tuple[tuple[str, int], ...]:
        frames = _FRAME.findall(trace)
        return tuple((file, int(at)) for file, at in frames if not calls.is_library(file))

    for node in graph.nodes:
        origin = Origin(lines_of(node.stack_trace or ""))
        if stack := node.meta.get("nn_module_stack"):
            key, (source, cls) = next(reversed(stack.items()))
            path = tuple(re.findall(r"\w+", _NOT_A_NAME.sub(" ", source)))
            origin = Origin(origin.lines, path, getattr(cls, "__name__", ""), key.split("@")[0])
        node.meta["origin"] = origin


def origin_of(node: Node) -> Origin:
    return node.meta.get("origin") or Origin()


def mark_sites(module: GraphModule) -> None:
    """Has each line of the generated ``forward`` count as the model's line that it came from."""
    sites = {node.name: origin_of(node).site for node in module.graph.nodes}
    assignments = enumerate(map(_ASSIGNED.match, module.code.split("\n")), 1)
    by_line = {number: sites.get(found[1], "") for number, found in assignments if found}
    module.forward.__globals__[calls.SITES] = by_line
