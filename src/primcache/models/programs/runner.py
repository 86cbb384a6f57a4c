"""Runs a program on a model's live tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from primcache.core.front import front
from primcache.core.program import Program
from primcache.models.graph.origins import mark_sites
from primcache.models.weights import registry
from primcache.pytorch import compat
from primcache.pytorch.fallback import needs_gradient


class Inputs(NamedTuple):
    """A program's inputs are these nodes' values, the constants, then what each source gives."""

    nodes: Sequence[Node]
    constants: Sequence[object]
    sources: Sequence[registry.Source]
    """Each gives a packed weight and a bias. Its members are positions among the earlier inputs."""


class Runner:
    """Holds no tensor, and is safe on any number of threads.

    A call that the program can't take, such as one under autocast or a profiler, goes through
    `module`, which has the same nodes. Both ways give the same bits, except that the sums of an
    average or a norm follow the layout of images.
    """

    def __init__(self, program: Program, inputs: Inputs, module: GraphModule) -> None:
        mark_sites(module)
        self._node_by_node = module.forward
        self._native = front.load_program(program)
        self._count = len(inputs.nodes)
        self._constants, self._sources = inputs.constants, inputs.sources

    def program(self, *arguments: Any) -> Sequence[Tensor]:
        is_unusual = compat.is_transforming() or torch.is_autocast_enabled("cpu")
        if not (is_unusual or needs_gradient(arguments)):
            inputs = [*arguments[: self._count], *self._constants]
            at: Any = inputs.__getitem__
            for derivation, parameters, statistics, settings, precision in self._sources:
                entry = registry.current(
                    derivation,
                    [*map(at, parameters)],
                    statistics and [*map(at, statistics)],
                    (*map(at, settings),) if settings else (),
                    precision,
                )
                if entry is None:
                    break
                inputs += entry.weight, entry.bias
            else:
                outputs = front.run_program(self._native, (*inputs,), compat.flags())
                if outputs is not None:
                    return outputs
        return self._node_by_node(*arguments)  # type: ignore[no-any-return]
