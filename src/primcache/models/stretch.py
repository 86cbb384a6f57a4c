"""A stretch of a compiled graph's layers, which becomes one run for each signature."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from primcache.core import settings
from primcache.core.cache import plans
from primcache.core.errors import Unsupported
from primcache.core.front import front
from primcache.models import registry
from primcache.models.graph import nodes
from primcache.models.layers import LAYERS
from primcache.models.registry import Entry
from primcache.pytorch import compat
from primcache.pytorch.run import Run
from primcache.pytorch.run_builder import RunBuilder

_UNKNOWN: Any = object()


class Stretch:
    """A graph of layers, and views of their results, that returns a tuple of tensors.

    A call that can't be a run, such as one that needs gradients, goes through the graph node
    by node. Both ways give the same bits.
    """

    def __init__(self, module: GraphModule) -> None:
        self._node_by_node = module.forward
        self._inputs = list(module.graph.find_nodes(op="placeholder"))
        *self._nodes, self._output = (n for n in module.graph.nodes if n.op != "placeholder")
        sources = {
            node: source(*node.args, **node.kwargs)
            for node in self._nodes
            if node.target in LAYERS and (source := LAYERS[node.target].source)
        }
        self._weighted = list(sources)

        # A source's members, as positions among the inputs and then these constants.
        members = [member for source in sources.values() for member in source.members]
        self._constants = [member for member in members if not isinstance(member, Node)]
        position = {id(value): at for at, value in enumerate((*self._inputs, *self._constants))}
        self._sources = [
            (source, [[position[id(member)] for member in part] for part in source[1:4]])
            for source in sources.values()
        ]
        packed = set(members)
        are_tensors = list(enumerate(node.meta["is_tensor"] for node in self._inputs))
        self._numbers = [at for at, is_tensor in are_tensors if not is_tensor]
        self._tensors = [
            at for at, is_tensor in are_tensors if is_tensor and self._inputs[at] not in packed
        ]
        self._identity = object()

    def call(self, *inputs: Any) -> Sequence[Tensor]:
        tensors = [inputs[at] for at in self._tensors]
        is_plain = not (compat.is_transforming() or torch.is_autocast_enabled("cpu"))
        layouts = front.signature_of_run(tensors, inputs) if is_plain else None
        if layouts is not None and (entries := self._entries(inputs)) is not None:
            route = torch.get_num_threads(), settings.current().keeps_to_onednn
            signature = (
                *(self._identity, layouts, route, compat.flags()),
                *[inputs[at] for at in self._numbers],
                *[entry.weight._operand for entry in entries],
            )
            run = plans.derived.get(signature, _UNKNOWN)
            if run is _UNKNOWN:
                plans.note_signature()
                run = plans.derived[signature] = self._build(RunBuilder(*route), inputs, entries)
            if run is not None:
                tensors += [entry.bias for entry in entries if entry.bias is not None]
                return run(tensors, [entry.weight for entry in entries])  # type: ignore[no-any-return]
        return self._node_by_node(*inputs)  # type: ignore[no-any-return]

    def _entries(self, inputs: Sequence[Any]) -> list[Entry] | None:
        """The current packed weight of each layer that has one, or None if any is read afresh."""
        value = [*inputs, *self._constants].__getitem__
        entries = []
        for source, (parameters, statistics, options) in self._sources:
            entry = registry.current(
                source.derivation,
                [*map(value, parameters)],
                [*map(value, statistics)],
                (*map(value, options),),
                source.precision,
            )
            if entry is None:
                return None
            entries.append(entry)
        return entries

    def _build(
        self, builder: RunBuilder, inputs: Sequence[Any], entries: Sequence[Entry]
    ) -> Run | None:
        values = dict(zip(self._inputs, inputs, strict=True))
        for at in self._tensors:
            values[self._inputs[at]] = builder.given(inputs[at])
        packed = {
            node: entry if entry.bias is None else entry._replace(bias=builder.given(entry.bias))
            for node, entry in zip(self._weighted, entries, strict=True)
        }
        try:
            for node in self._nodes:
                positional: Any
                named: Any
                positional, named = map_arg((node.args, node.kwargs), values.__getitem__)
                if node.target in LAYERS and (call := LAYERS[node.target].call):
                    values[node] = builder.call(*call(packed.get(node), *positional, **named))
                else:
                    values[node] = nodes.function_of(node)(*positional, **named)
            return builder.finish([values[node] for node in self._output.args[0]])
        except Unsupported:
            return None
