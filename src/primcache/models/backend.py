"""The ``torch.compile`` backend: ``torch.compile(model, backend="primcache")``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from torch.fx import GraphModule

from primcache.models.graph import attention, channels, fuse, gather, lower, simplify

_PASSES = (
    simplify.drop_idle_dropout,
    simplify.recognise_gelu,
    lower.lower_layers,
    fuse.fuse_epilogues,
    attention.join_projections,
    attention.lower_attention,
    channels.keep_channels_last,
    simplify.drop_float_inputs,
    gather.gather_runs,
)


def compile_graph(module: GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """Rewrites Dynamo's graph into calls of primcache, and leaves the other nodes to torch.

    The example inputs go unused: another instance of the model shares this graph, so weights are
    looked up by the tensors that arrive with each call. The rewritten nodes are differentiable,
    which spares tracing a backward graph.
    """
    given = module.graph.find_nodes(op="placeholder")
    for rewrite in _PASSES:
        rewrite(module.graph)
    module.graph.lint()
    module.recompile()
    forward, is_read = module.forward, [not node._erased for node in given]

    def run(*inputs: object) -> Any:
        # Dynamo leaves out the inputs that the rewrites erased, unless it gave us a copy.
        return forward(*(compress(inputs, is_read) if len(inputs) == len(is_read) else inputs))

    return run
