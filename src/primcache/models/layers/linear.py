"""Linear layers, alone or side by side."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from primcache.core.operator import Call
from primcache.models import registry
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.layer import Derived, Layer, reads_afresh
from primcache.models.layers.opaque import autocast_dtype, layer_operator
from primcache.models.registry import Derivation, Source
from primcache.ops.fusion import call_fused
from primcache.ops.products import LINEAR
from primcache.pytorch.packing import Precision


def _joined_bias(*tensors: Tensor | None) -> Tensor | None:
    biases = [bias for bias in tensors[len(tensors) // 2 :] if bias is not None]
    return torch.cat(biases) if biases else None


_JOINED = Derivation(lambda *tensors: torch.cat(tensors[: len(tensors) // 2]), _joined_bias)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool = False,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
    precision: Precision | None = None,
) -> Tensor:
    """`primcache.linear`; `transposed` says that the weight is stored inputs by outputs."""
    entry = None
    if not reads_afresh(weight, input, bias, residual):
        entry = registry.current(*_source(input, weight, bias, transposed, precision=precision))
    matrix = entry.weight if entry else weight.T if transposed else weight
    return call_fused(LINEAR, (input, matrix, bias), (), activation, residual)


def _source(
    _: object, weight: Tensor, __: object, transposed: bool = False, **options: Any
) -> Source:
    storage = registry.TRANSPOSED if transposed else registry.AS_STORED
    return Source(storage, (weight,), precision=options.get("precision"))


def _call(
    derived: Derived,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *_: object,
    residual: Tensor | None = None,
    activation: str | None = None,
    **__: object,
) -> Call:
    return LINEAR, (input, derived[0], bias, residual), (activation,)


def joined_linear(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    *,
    precision: Precision | None = None,
) -> Tensor:
    """The results of several linear layers of one input, side by side."""
    entry = None
    if not reads_afresh(*weights, *biases, input):
        entry = registry.current(*_joined_source(input, weights, biases, precision=precision))
    if entry is None:
        layers = zip(weights, biases, strict=True)
        return torch.cat([linear(input, *layer, precision=precision) for layer in layers], -1)
    return call_fused(LINEAR, (input, entry.weight, entry.bias), (), None, None)


def _joined_source(
    _: object, weights: Sequence[Tensor], biases: Sequence[Tensor | None], **options: Any
) -> Source:
    return Source(_JOINED, (*weights, *biases), precision=options.get("precision"))


_OPAQUE = layer_operator(
    "packed_linear",
    "bool transposed",
    lambda *values: linear(*values[:-1], precision=values[-1]),
    lambda input, weight, bias, transposed: F.linear(
        input, weight.T if transposed else weight, bias
    ),
)


def _forward(transposed: bool, module: Any, input: Tensor) -> Tensor:
    arguments, precision = (
        (input, module.weight, module.bias, transposed),
        module._primcache_precision,
    )
    if is_dynamo_compiling():
        return _OPAQUE(*arguments, precision, autocast_dtype())
    return linear(*arguments, precision=precision)


def _lower(node: Node) -> None:
    if node.target is _OPAQUE:
        nodes.replace(node, linear, *node.args[:4], precision=node.args[4])
    elif calls(node, "linear"):
        bound = nodes.bind(node, "input", "weight", bias=None)
        if bound and nodes.rank(bound["weight"]) == 2:
            nodes.replace(node, linear, bound["input"], bound["weight"], bound["bias"])
    elif node.target is torch.addmm:
        _lower_addmm(node)


def _lower_addmm(node: Node) -> None:
    """GPT-2's linear layer: its rows are folded by one view, and unfolded by another."""
    bound = nodes.bind(node, "input", "mat1", "mat2")
    if not bound or nodes.rank(bound["input"]) != 1:
        return
    bias, folded, weight = bound["input"], bound["mat1"], bound["mat2"]
    unfolded = nodes.only_user(node)
    if unfolded and _only_folds_rows(folded, node, unfolded):
        nodes.replace(unfolded, linear, folded.args[0], weight, bias, True)
        nodes.erase_unused(node, folded)
    else:
        nodes.replace(node, linear, folded, weight, bias, True)


def _only_folds_rows(folded: Node, product: Node, unfolded: Node) -> bool:
    # This brings in sympy, which `optimize` has no use for.
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    if not (calls(folded, "view") and calls(unfolded, "view")):
        return False
    examples = [nodes.example(node) for node in (folded.args[0], folded, product, unfolded)]
    source, rows, result, final = examples
    return (
        source.dtype == rows.dtype
        and result.dtype == final.dtype
        and source.dim() > 0
        and statically_known_true(source.shape[-1] == rows.shape[-1])
        and statically_known_true(sym_eq(final.shape, (*source.shape[:-1], result.shape[-1])))
        and nodes.can_move_to(product, unfolded)
        and nodes.can_move_to(folded, product)
    )


_STORAGE = {
    "torch.nn.modules.linear.Linear": registry.AS_STORED,
    "transformers.pytorch_utils.Conv1D": registry.TRANSPOSED,
}
_MODULES = {name: partial(_forward, it is registry.TRANSPOSED) for name, it in _STORAGE.items()}
LAYERS = (
    Layer(linear, _MODULES, _lower, _call, _source, storage=_STORAGE),
    Layer(
        joined_linear,
        call=lambda derived, input, *_, **__: _call(derived, input, *derived),
        source=_joined_source,
    ),
)
