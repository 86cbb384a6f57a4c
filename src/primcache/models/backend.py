"""The ``torch.compile`` backend: ``torch.compile(model, backend="primcache")``."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

from torch.fx import Graph, GraphModule

from primcache.models import patterns
from primcache.models.graph import nodes
from primcache.models.graph.origins import mark_sites
from primcache.models.layers import LAYERS, transformer
from primcache.models.passes import borders, exclusion, fuse, simplify, synonyms
from primcache.models.passes.ledger import Ledger
from primcache.models.programs import gather, padded_rows
from primcache.pytorch.compat import is_erased, lift_limit_on_graphs
from primcache.pytorch.packing import Precision, check_precision


def _lower_layers(graph: Graph) -> None:
    for node in list(graph.nodes):
        if nodes.form(node) is not None and not nodes.is_excluded(node):
            for layer in LAYERS.values():
                if layer.lower and not is_erased(node):
                    layer.lower(node)


def _set_precision(graph: Graph, precision: Precision | None) -> None:
    """For each layer with a packed weight, unless `optimize` has given it one."""
    for node in graph.nodes:
        if precision and node.target in LAYERS and LAYERS[node.target].source:
            node.kwargs = {"precision": precision, **node.kwargs}


_PASSES = (
    exclusion.mark_excluded,
    simplify.announce_dual_levels,
    transformer.spell_out,
    synonyms.spell_plainly,
    simplify.drop_idle_dropout,
    simplify.drop_idle_casts,
    padded_rows.take_marks,
    simplify.share_sizes,
    simplify.make_writes_pure,
    simplify.fix_slopes_and_bounds,
    patterns.recognise_activations,
    _lower_layers,
    patterns.recognise_formulas,
    simplify.share_unsqueezes,
    borders.fold_padding,
    fuse.fuse_epilogues,
    simplify.drop_float_inputs,
)


_OPTIONS: frozenset[str] = frozenset({"precision"})
"""The keys of ``options=`` that mean something here."""


def _warn_of_unknown(options: Mapping[str, object]) -> None:
    # No error, since a program may pass Inductor's options to whichever backend it is given.
    if unknown := [name for name in options if name not in _OPTIONS]:
        warnings.warn(
            f"the primcache backend ignores unknown options: expected "
            f"{', '.join(sorted(_OPTIONS)) or 'none'}, got {', '.join(map(repr, unknown))}",
            stacklevel=2,
        )


def lower(
    module: GraphModule, example_inputs: Sequence[object], precision: Precision | None = None
) -> Callable[..., Any]:
    """Rewrites Dynamo's graph into programs, and leaves the other nodes to torch.

    No example input is kept: other blocks and models share this graph, so weights are looked up by
    the tensors that arrive with each call. The rewritten nodes are differentiable, which spares
    tracing a backward graph.
    """
    given = module.graph.find_nodes(op="placeholder")
    ledger = Ledger(module, example_inputs)
    for rewrite in _PASSES:
        rewrite(module.graph)
    _set_precision(module.graph, precision)
    ledger.note_rewrites(module)
    gather.gather_programs(module.graph)
    module.graph.lint()
    module.recompile()
    mark_sites(module)
    ledger.close()
    forward, is_read = module.forward, [not is_erased(node) for node in given]

    def run(*inputs: object) -> Any:
        ledger.note_call(inputs)
        # Dynamo leaves out the inputs that the rewrites erased, unless it gave us a copy.
        return forward(*(compress(inputs, is_read) if len(inputs) == len(is_read) else inputs))

    return run


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """The backend. Each `mode` gives the same graph, as there is nothing to tune."""
    _warn_of_unknown(options or {})
    precision: Any = (options or {}).get("precision")
    check_precision(precision)
    lift_limit_on_graphs()
    return lower(module, example_inputs, precision)
