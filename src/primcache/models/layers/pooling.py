"""Max pooling in a compiled model that needs no gradient."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from primcache.core.dtypes import FLOAT32
from primcache.core.layout import Dims
from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.layers.layer import Layer
from primcache.ops.arguments import integers
from primcache.ops.pooling import MAX_POOLS
from primcache.pytorch.dispatch import call


def max_pool(input: Tensor, window: Dims, stride: Dims, padding: Dims) -> Tensor:
    """``max_pool2d``."""
    return call(*_call(None, input, window, stride, padding))


def _call(_: None, input: Tensor, *geometry: Dims) -> Call:
    return MAX_POOLS[1], (input,), (*geometry, (1,), False)


def _lower(node: Node) -> None:
    if node.target is not F.max_pool2d or nodes.example(node).requires_grad:
        return
    plain = {"dilation": 1, "ceil_mode": False, "return_indices": False}
    bound, result = (
        nodes.bind(node, "input", "kernel_size", stride=None, padding=0, **plain),
        nodes.form(node),
    )
    if not (bound and result and len(result.shape) == 4 and result.dtype == FLOAT32):
        return
    is_plain = all(bound[name] == value for name, value in plain.items())
    if is_plain and node.all_input_nodes == [bound["input"]]:
        given = bound["kernel_size"], bound["stride"] or bound["kernel_size"], bound["padding"]
        pairs = ((integers("max_pool2d", value) * 2)[:2] for value in given)
        nodes.replace(node, max_pool, bound["input"], *pairs)


LAYERS = (Layer(max_pool, lower=_lower, call=_call),)
