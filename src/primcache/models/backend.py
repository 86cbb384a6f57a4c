"""The ``torch.compile`` backend: ``torch.compile(model, backend="primcache")``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
    simplify.drop_unused_numbers,
    gather.gather_runs,
)


def compile_graph(module: GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """Rewrites Dynamo's graph into calls of primcache, and leaves the other nodes to torch.

    The example inputs go unused: another instance of the model shares this graph, so weights are
    looked up by the tensors that arrive with each call. The rewritten nodes are differentiable,
    which spares tracing a backward graph.
    """
    for rewrite in _PASSES:
        rewrite(module.graph)
    module.graph.lint()
    module.recompile()
    return module.forward
