"""Finds a model's compiled graphs, and what became of each of its modules in them."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import CodeType

from torch import nn

from primcache.core import settings
from primcache.models.capture import traces
from primcache.models.layers import LAYERS
from primcache.models.passes import ledger as graphs
from primcache.models.passes.ledger import Fate, Ledger, Use
from primcache.observe.calls import is_library
from primcache.pytorch import compat

Path = tuple[str, ...]


class Compilation:
    """For each function that Dynamo traced, the graph that ran last on a model's weights.

    A module's fate is from the last graph that ran it, which may be an earlier one: `generate`
    projects the keys of cross-attention only for its first token.
    """

    def __init__(self, named: Mapping[str, nn.Module]) -> None:
        self._modules = {tuple(filter(None, name.split("."))): it for name, it in named.items()}
        self._owners: dict[graphs.Identity, list[Path]] = {}
        for path, module in self._modules.items():
            for weight in filter(graphs.is_weight, module.parameters(recurse=False)):
                self._owners.setdefault(graphs.identity(weight), []).append(path)
        self._forwards = set(filter(None, map(_forward_code, {*map(type, named.values())})))

        self.uncaptured: dict[str, str] = {}
        """The blocks whose latest calls ran as under plain `optimize`, and why."""
        self._outdated: dict[graphs.Identity, int] = {}
        self.has_blocks = any(getattr(it, "_primcache_is_block", False) for it in named.values())
        for name, module in named.items():
            if (block := traces.blocks.get(module)) and block.why_not:
                self.uncaptured[name or "(model)"] = block.why_not
                weights = map(graphs.identity, filter(graphs.is_weight, module.parameters()))
                self._outdated |= dict.fromkeys(weights, block.since)

        self.wrapped = {
            inner for it in named.values() if compat.is_compiled(it) for inner in it.modules()
        }
        """The modules inside a ``torch.compile``, whatever its backend."""
        self.fates: dict[nn.Module, Fate] = {}
        uses = self._own_uses()
        self.graphs = _latest(uses)
        for ledger, use in uses:
            self._read_paths(ledger, use)
            self._read_weights(ledger, use)
        if settings.current().keeps_to_onednn:
            left = Fate(False, "stays with torch: oneDNN has no kernel for it")
            self.fates |= {module: left for module, fate in self.fates.items() if fate.formula}

    def operators(self) -> tuple[Counter[str], Counter[str]]:
        """How often each is called in primcache, and in torch."""
        ours = sum((graph.in_primcache for graph in self.graphs), Counter[str]())
        torchs = sum((graph.in_torch for graph in self.graphs), Counter[str]())
        for layer in LAYERS.values() if settings.current().keeps_to_onednn else ():
            if layer.is_own:
                torchs[layer.function.__name__] += ours.pop(layer.function.__name__, 0)
        return ours, +torchs

    def breaks(self) -> dict[str, str]:
        """Dynamo's reason for each ``file:line`` at which it ended a graph."""
        # A break with no operator before it gives the backend no graph to hear of it by.
        unseen = (it for it in compat.graph_breaks() if self._is_in_a_forward(it[1]))
        found: dict[str, str] = {}
        for reason, lines in (*filter(None, (graph.ending for graph in self.graphs)), *unseen):
            own = [line for line in lines if not is_library(line[0])] or lines
            if own:
                found.setdefault("{}:{}".format(*own[-1]), reason.strip().partition("\n")[0])
        return found

    def _own_uses(self) -> list[tuple[Ledger, Use]]:
        """From the earliest on."""
        uses = [(it, use) for it in graphs.ledgers() for use in it.uses.copy().values()]
        uses = [(ledger, use) for ledger, use in uses if not self._is_outdated(use)]
        if not (self.wrapped or any(self._is_on_its_weights(use) for _, use in uses)):
            return []
        return [
            (ledger, use)
            for ledger, use in sorted(uses, key=lambda pair: pair[1].time)
            if (
                self._is_on_its_weights(use) if use.weights else self._is_in_a_forward(ledger.lines)
            )
        ]

    def _is_outdated(self, use: Use) -> bool:
        return any(use.time < self._outdated.get(weight, 0) for weight in use.weights)

    def _is_on_its_weights(self, use: Use) -> bool:
        return any(weight in self._owners for weight in use.weights)

    def _is_in_a_forward(self, lines: Iterable[tuple[str, int]]) -> bool:
        return any(
            code.co_filename == file and any(at == line for *_, at in code.co_lines())
            for file, line in lines
            for code in self._forwards
        )

    def _read_weights(self, ledger: Ledger, use: Use) -> None:
        for number, readers in ledger.by_weight.items():
            for module in (self._modules[it] for it in self._owners.get(use.weights[number], ())):
                # A tied weight has readers of several kinds.
                alike = [fate for kind, fate in readers if kind == type(module).__name__]
                fate = max(alike or [fate for _, fate in readers], key=lambda it: it.taken)
                self.fates[module] = fate

    def _read_paths(self, ledger: Ledger, use: Use) -> None:
        """A module without weights is found from its nearest relative that has one."""
        places: dict[Path, Path] = {}
        for weight, readers in zip(use.weights, ledger.readers, strict=True):
            owners = self._owners.get(weight, ())
            for origin in readers:
                alike = [it for it in owners if type(self._modules[it]).__name__ == origin.kind]
                if len(alike) == 1:
                    for up in range(min(len(origin.path), len(alike[0]) + 1)):
                        places[_above(origin.path, up)] = _above(alike[0], up)
        by_id = {str(id(module)): module for module in self._modules.values()}
        for path, (origin, fate) in ledger.by_path.items():
            known = next((n for n in range(len(path), 0, -1) if path[:n] in places), 0)
            module = self._modules.get(places[path[:known]] + path[known:]) if known else None
            module = by_id.get(origin.module_id) if module is None else module
            if module is not None and type(module).__name__ == origin.kind:
                self.fates[module] = fate


def _latest(uses: Sequence[tuple[Ledger, Use]]) -> list[Ledger]:
    """The graphs that no later one of the same function has replaced."""
    latest, seen = [], set[object]()
    for ledger, use in reversed(uses):
        keys = {(ledger.function, weight) for weight in use.weights or [(0, 0)]}
        if seen.isdisjoint(keys):
            latest.append(ledger)
            seen |= keys
    return latest[::-1]


def _above(path: Sequence[str], steps: int) -> Path:
    return tuple(path[: len(path) - steps])


def _forward_code(cls: type[nn.Module]) -> CodeType | None:
    forward = inspect.getattr_static(cls, "forward")
    code: CodeType | None = getattr(inspect.unwrap(forward), "__code__", None)
    return None if code is None or is_library(code.co_filename) else code
