"""Batch norms that no convolution takes in, instance norms and PReLU.

Alone, torch's batch norm and PReLU are as fast as ours, so only programs take those.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from primcache.models.graph import nodes
from primcache.models.layers.convolution import convolution
from primcache.models.layers.images import where_faster
from primcache.models.layers.layer import Layer, layer_of
from primcache.ops.group_norm import GROUP_NORM
from primcache.ops.per_channel import (
    BATCH_NORM,
    PRELU,
    can_be_joined,
    instance_norm,
    joined,
    prelu,
)

_RANKS = {nn.InstanceNorm1d: 3, nn.InstanceNorm2d: 4, nn.InstanceNorm3d: 5}
_LEAST_ELEMENTS = 2**19


def _instance_forward(module: Any, input: Tensor) -> Tensor | None:
    is_batch = input.dim() == _RANKS.get(module._primcache_original)
    has_statistics = module.track_running_stats or module.running_mean is not None
    if has_statistics or not is_batch or input.shape[1] != module.num_features:
        return None
    return instance_norm(input, weight=module.weight, bias=module.bias, eps=module.eps)


def _lower_batch_norm(node: Node) -> None:
    bound = nodes.inference_batch_norm(node)
    if not (bound and nodes.is_inferred(node)):
        return
    input, statistics = bound["input"], (bound["running_mean"], bound["running_var"])
    is_folded = input.target is convolution and nodes.only_user(input) is node
    if not is_folded and can_be_joined(*map(nodes.example, statistics)):
        with node.graph.inserting_before(node):
            both = node.graph.call_function(joined, statistics)
        example = joined(*map(nodes.example, statistics))
        both.meta = {**node.meta, "example_value": example, "is_primcache": True}
        nodes.replace(
            node, _BATCH.function, input, bound["weight"], bound["bias"], both, bound["eps"]
        )


def _lower_instance_norm(node: Node) -> None:
    """As a group norm, which keeps whichever layout a program has given the input."""
    if node.target is not F.instance_norm or not nodes.is_inferred(node):
        return
    absent = dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
    bound = nodes.bind(node, "input", **absent, use_input_stats=True, momentum=0.1, eps=1e-5)
    if not bound or bound["running_mean"] or bound["running_var"]:
        return
    input = nodes.example(bound["input"])
    if input.dim() > 2 and input.is_contiguous() and not nodes.has_uncertain_layout(node):
        channels = input.shape[1]
        if isinstance(channels, torch.SymInt) and not channels.node.expr.is_number:
            with node.graph.inserting_before(node):
                groups = node.graph.call_method("size", (bound["input"], 1))
            groups.meta = {"example_value": channels}
        else:
            groups = nodes.hint(channels)
        operands = bound["input"], bound["weight"], bound["bias"]
        nodes.replace(node, _INSTANCE.function, *operands, groups, bound["eps"])


def _lower_prelu(node: Node) -> None:
    bound = nodes.calls(node, "prelu") and nodes.bind(node, "input", "weight")
    if bound and nodes.is_inferred(node):
        nodes.replace(node, prelu, bound["input"], bound["weight"])


_MODULES = {
    "torch.nn.modules.instancenorm._InstanceNorm": where_faster(_instance_forward, _LEAST_ELEMENTS)
}
_BATCH = layer_of(BATCH_NORM, lower=_lower_batch_norm)
_INSTANCE = layer_of(GROUP_NORM, modules=_MODULES, lower=_lower_instance_norm, is_own=True)
_PRELU = Layer(prelu, lower=_lower_prelu, call=lambda _, *operands: (PRELU, operands, ()))
LAYERS = _BATCH, _INSTANCE, _PRELU
