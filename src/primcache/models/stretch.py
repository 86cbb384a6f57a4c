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
from primcache.core.errors import Unsupported, require
from primcache.core.front import front
from primcache.models import registry
from primcache.models.explaining.origins import mark_sites, origin_of
from primcache.models.graph import glue, nodes
from primcache.models.layers import LAYERS
from primcache.models.registry import Entry
from primcache.observe.calls import at_sites
from primcache.pytorch import compat
from primcache.pytorch.run import Run
from primcache.pytorch.run_builder import RunBuilder
from primcache.pytorch.template import Route, Template

_UNKNOWN: Any = object()
_PACKED = object()
"""Stands for a parameter that has been packed: a template must keep no weight alive."""
_CALLS_PER_SIGNATURE = 64
"""A run of this many calls takes about as much memory as the binding of one signature."""


class Stretch:
    """A graph of layers, with views and glue between them, that returns a tuple of tensors.

    A call that can't be a run, such as one that needs gradients, goes through the graph node
    by node. Both ways give the same bits.
    """

    def __init__(self, module: GraphModule) -> None:
        mark_sites(module)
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

        calls = [node for node in self._nodes if node.target in LAYERS or node.meta["call"]]
        self._written = [
            position[id(node.args[0])] for node in calls if node.meta["call"] is glue.index_copy
        ]
        self._sites = [origin_of(node).site for node in calls]

    def call(self, *inputs: Any) -> Sequence[Tensor]:
        tensors = [inputs[at] for at in self._tensors]
        is_plain = not (compat.is_transforming() or torch.is_autocast_enabled("cpu"))
        layouts = front.signature_of_run(tensors, inputs) if is_plain else None
        written = [inputs[at] for at in self._written]
        is_run = layouts is not None and all(map(_can_write, written))
        if is_run and (entries := self._entries(inputs)) is not None:
            route = Route(torch.get_num_threads(), settings.current().keeps_to_onednn)
            kind = self._identity, route, compat.flags(), *[it.weight._operand for it in entries]
            numbers = [inputs[at] for at in self._numbers]
            tensors += [entry.bias for entry in entries if entry.bias is not None]
            signature = kind, layouts, *numbers
            run = plans.derived.get(signature, _UNKNOWN)
            if run is _UNKNOWN:
                for _ in range(1 + len(self._sites) // _CALLS_PER_SIGNATURE):
                    plans.note_signature()
                given = [*numbers, *tensors]
                run = plans.derived[signature] = self._run_for(given, entries, route, kind)
            if run is not None:
                if written:
                    torch.autograd.graph.increment_version(written)
                weights = [entry.weight for entry in entries]
                return at_sites(iter(self._sites), run, tensors, weights)  # type: ignore[no-any-return]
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

    def _run_for(
        self, given: Sequence[Any], entries: Sequence[Entry], route: Route, kind: object
    ) -> Run | None:
        template: Template | None = plans.derived.get(kind)
        try:
            if template and (run := template.run_for(given)):
                return run
            template = plans.derived[kind] = self._record(given, entries, route)
            return template.run_for(given)
        except Unsupported:
            return None

    def _record(self, given: Sequence[Any], entries: Sequence[Entry], route: Route) -> Template:
        builder = RunBuilder(route)
        terms = iter([*map(builder.given, given)])
        values: dict[Node, Any] = dict.fromkeys(self._inputs, _PACKED)
        values |= {self._inputs[at]: next(terms) for at in (*self._numbers, *self._tensors)}
        packed = {
            node: (entry.weight._operand, None if entry.bias is None else next(terms))
            for node, entry in zip(self._weighted, entries, strict=True)
        }
        for node in self._nodes:
            arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
            positional, named = arguments
            if make := node.meta["call"]:
                operands = map(values.get, node.all_input_nodes)
                require(_PACKED not in operands, "a packed weight is read as it lies")
                destination = positional[0] if make is glue.index_copy else None
                values[node] = builder.call(make, positional, named, destination)
            elif node.target in LAYERS and (make := LAYERS[node.target].call):
                values[node] = builder.call(make, (packed.get(node), *positional), named)
            else:
                view = builder.view(nodes.function_of(node), *positional, **named)
                values[node] = positional[0] if nodes.calls(node, "contiguous") else view
        return builder.finish([values[node] for node in self._output.args[0]])


def _can_write(tensor: Tensor) -> bool:
    """Also ends any sharing of copy-on-write memory."""
    return (torch.is_inference_mode_enabled() or not tensor.is_inference()) and bool(
        tensor.data_ptr() and tensor.is_contiguous()
    )
