"""What the compile backend did with each graph, and which weights the graph has run on.

Instances of a class share their graphs, so only the weights of a call tell whose it was.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from primcache.core.dtypes import FLOATS
from primcache.models.frozen import FrozenWeight
from primcache.models.graph import nodes
from primcache.models.graph.origins import Origin, note_origins, origin_of
from primcache.models.layers import LAYERS
from primcache.observe import setbacks
from primcache.pytorch import compat
from primcache.pytorch.tensors import dtype_of

Identity = tuple[int, int]

_MOST_INPUTS_NAMED = 4

now = itertools.count(1).__next__
"""The clock by which the latest call is told."""
_ledgers: dict[int, weakref.ref[Ledger]] = {}


class Fate(NamedTuple):
    """What became of a layer."""

    taken: bool
    note: str = ""
    dtype: torch.dtype | None = None
    """Of its product."""
    formula: str = ""
    """Its operator, if only a kernel of primcache's own computes that."""


_WITH_TORCH = Fate(False, "stays with torch")


@dataclass
class Use:
    weights: Sequence[Identity]
    storages: Sequence[weakref.ref[torch.UntypedStorage]]
    """The death of any drops the use."""
    time: int = 0


def is_weight(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and type(value) in (nn.Parameter, FrozenWeight)
    return is_plain and getattr(value, "layout", None) is torch.strided


def identity(weight: Tensor) -> Identity:
    return id(weight), compat.storage_id(weight)


def ledgers() -> list[Ledger]:
    return [ledger for reference in _ledgers.copy().values() if (ledger := reference())]


class Ledger:
    """Made before the rewrites. It holds no tensor, and lives as long as its compiled graph."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[object]) -> None:
        note_origins(module.graph)
        self.function = compat.traced_function_id(module)
        self.ending = compat.graph_break_of(module)
        self.uses: dict[object, Use] = {}
        self.by_weight: dict[int, list[tuple[str, Fate]]] = {}
        """For each weight, the fates of its readers, with their modules' kinds."""
        self.by_path: dict[tuple[str, ...], tuple[Origin, Fate]] = {}
        self.in_primcache: Counter[str] = Counter()
        self.in_torch: Counter[str] = Counter()

        self._given = list(module.graph.find_nodes(op="placeholder"))
        pairs = zip(self._given, example_inputs, strict=False)
        self._weights = [node for node, value in pairs if is_weight(value)]
        self.readers = [[*map(origin_of, node.users)] for node in self._weights]
        """For each weight, where the model reads it."""
        self._traced = list(filter(_computes, module.graph.nodes))
        self.lines = {line for node in self._traced for line in origin_of(node).lines[:1]}
        setbacks.note("trace", lambda: _describe_trace(self._given, self._traced))
        for node in self._traced:
            # Unless a node of the same module outlives the rewrites.
            if nodes.calls(node, *nodes.DROPOUTS, "to", "float", "type_as"):
                self._set(node, Fate(False, "dropped: it changes nothing"), replaces=False)
            else:
                self._set(node, Fate(True, "fused into a neighbour"))

    def note_rewrites(self, module: GraphModule) -> None:
        """To be called before programs are gathered."""
        self._rewritten = list(filter(_computes, module.graph.nodes))
        numbers = {node: number for number, node in enumerate(self._weights)}
        layers = [node for node in self._rewritten if node.target in LAYERS]
        self._others = [node for node in self._rewritten if node.target not in LAYERS]
        for node in self._others:
            self._set(node, _WITH_TORCH)
        for node in (*self._others, *layers):
            fate = _fate(node) if node.target in LAYERS else _WITH_TORCH
            self._set(node, fate)
            for number, source in ((numbers.get(it), it) for it in node.all_input_nodes):
                is_folded = fate.taken and source in node.kwargs.get("norm", ())
                own = Fate(True, "folded into its convolution") if is_folded else fate
                if number is not None and (node.target in LAYERS or not _is_view(node)):
                    self.by_weight.setdefault(number, []).append((origin_of(node).kind, own))
            if node.target in LAYERS:
                (self.in_primcache if fate.taken else self.in_torch)[_name(node)] += 1

    def close(self) -> None:
        """To be called once the graph is final. Lets go of its nodes."""
        left = [node for node in self._others if not compat.is_erased(node)]
        self.in_torch.update(_name(node) for node in left if not _is_view(node))
        paths = {origin_of(node).path for node in left}
        for node in self._others:
            path = origin_of(node).path
            if path not in paths and self.by_path[path][1] is _WITH_TORCH:
                self._set(node, Fate(True, "part of a program"))
        kept = [node for node in self._given if not compat.is_erased(node)]
        # Dynamo may leave out the inputs that the rewrites erased.
        self._positions = {
            len(inputs): [inputs.index(node) if node in inputs else -1 for node in self._weights]
            for inputs in (kept, self._given)
        }
        del self._given, self._weights, self._traced, self._rewritten, self._others
        # The callback runs no Python code, in which a KeyboardInterrupt would be lost.
        _ledgers[id(self)] = weakref.ref(self, functools.partial(_ledgers.pop, id(self)))

    def note_call(self, inputs: Sequence[Any]) -> None:
        positions = self._positions[len(inputs)]
        key = (id(inputs[positions[0]]), id(inputs[positions[-1]])) if positions else None
        use = self.uses.get(key)
        if use is None:
            weights = [inputs[at] for at in positions]
            drop = functools.partial(self.uses.pop, key)
            storages = [weakref.ref(weight.untyped_storage(), drop) for weight in weights]
            use = self.uses[key] = Use([*map(identity, weights)], storages)
        use.time = now()

    def _set(self, node: Node, fate: Fate, replaces: bool = True) -> None:
        origin = origin_of(node)
        if replaces or origin.path not in self.by_path:
            self.by_path[origin.path] = origin, fate


def _describe_trace(given: Sequence[Node], traced: Sequence[Node]) -> str:
    site = next(filter(None, (origin_of(node).site for node in traced)), "torch's own modules")
    values = (nodes.example(node) for node in given if nodes.is_tensor(node))
    inputs = [
        f"{dtype_of(it.dtype).name} {tuple(it.shape)}"
        for it in values
        if not isinstance(it, nn.Parameter)
    ]
    return f"{site}, for {', '.join(inputs[:_MOST_INPUTS_NAMED]) or 'no input'}"


def _computes(node: Node) -> bool:
    return node.op.startswith("call_") and (nodes.is_tensor(node) or node.target in LAYERS)


def _is_view(node: Node) -> bool:
    """Whether it computes nothing. A write in place shares its argument's memory too."""
    base, name = node.args[0] if node.args else None, _name(node)
    if name == "getitem" and not nodes.is_tensor(base):
        return True
    writes = name.endswith("_") or name in ("iadd", "isub", "imul") or nodes.writes(node)
    values = map(nodes.example, (node, base))
    have_memory = all(compat.is_fake(it) and it.layout is torch.strided for it in values)
    return have_memory and not writes and nodes.shares_memory(node, base)


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _fate(node: Node) -> Fate:
    result: Any = nodes.example(node)
    result = result[0] if isinstance(result, tuple) else result
    if dtype_of(result.dtype) not in FLOATS:
        return Fate(False, f"no kernel computes in {result.dtype}")
    if LAYERS[node.target].is_own:
        return Fate(True, formula=_name(node))
    dtype = result.dtype if LAYERS[node.target].source else None
    if result.requires_grad:
        return Fate(True, "unfused and unpacked: the call needed gradients" if dtype else "", dtype)
    parts = (
        "weight norm" if node.kwargs.get("weight_norm") else None,
        "batch norm" if node.kwargs.get("norm") else None,
        "scale" if node.kwargs.get("scale") else None,
        "residual" if node.kwargs.get("residual") else None,
        node.kwargs.get("activation"),
    )
    fused = ", ".join(str(part) for part in parts if part)
    return Fate(True, fused and f"fused with {fused}", dtype)
