"""Layer norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from primcache.models.graph import nodes
from primcache.models.layers.layer import Call, Layer
from primcache.ops.normalization import LAYER_NORM, layer_norm


def _forward(module: Any, input: Tensor) -> Tensor:
    return layer_norm(input, module.normalized_shape, module.weight, module.bias, module.eps)


def _lower(node: Node) -> None:
    if node.target is not F.layer_norm:
        return
    names = "input", "normalized_shape", "weight", "bias", "eps"
    if bound := nodes.bind(node, *names[:2], weight=None, bias=None, eps=1e-5):
        nodes.replace(node, layer_norm, *(bound[name] for name in names))


def _call(_: None, input: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Call:
    return LAYER_NORM, (input, weight, bias), (tuple(shape), eps)


LAYERS = (Layer(layer_norm, {"torch.nn.modules.normalization.LayerNorm": _forward}, _lower, _call),)
