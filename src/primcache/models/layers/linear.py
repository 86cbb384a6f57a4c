"""Linear layers."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers import folding
from primcache.models.layers.layer import Derived, Layer
from primcache.models.layers.opaque import autocast_dtype, layer_operator, with_precision
from primcache.models.weights import registry
from primcache.models.weights.registry import Source
from primcache.ops.products import LINEAR


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False, **options: Any
) -> Tensor:
    """`folding.product`; `transposed` says that the weight is stored inputs by outputs."""
    return folding.product(LINEAR, input, weight, bias, (), transposed, **options)


def _source(_: object, *parameters: Any, **options: Any) -> Source:
    return folding.source_of(*parameters, **options)


def _call(derived: Derived, input: Any, _: object, bias: Any, *__: object, **options: Any) -> Call:
    return LINEAR, folding.operands_of(derived, input, bias, options), (options.get("activation"),)


def _result(input: Tensor, weight: Tensor, _: object, transposed: bool) -> Tensor:
    """Tracing this takes a fraction of the time of ``F.linear``'s views and product."""
    return input.new_empty((*input.shape[:-1], weight.shape[transposed]))


OPAQUE = layer_operator(
    "packed_linear",
    "bool transposed",
    lambda *values: linear(*values[:-1], precision=values[-1]),
    _result,
)


def _forward(transposed: bool, module: Any, input: Tensor) -> Tensor:
    weight, folds = folding.stored_weight(module)
    precision = module._primcache_precision
    return linear(input, weight, module.bias, transposed, precision=precision, **folds)


def _traced(transposed: bool, module: Any, input: Tensor) -> Tensor:
    precision = module._primcache_precision
    return OPAQUE(input, module.weight, module.bias, transposed, precision, autocast_dtype())


def _lower(node: Node) -> None:
    if node.target is OPAQUE:
        given: Any = node.args
        if given[3]:
            nodes.replace(node, linear, *given[:4], **with_precision(given[4]))
        else:
            _replace(node, given[0], given[1], given[2], **with_precision(given[4]))
    elif calls(node, "linear"):
        bound = nodes.bind(node, "input", "weight", bias=None)
        if bound and nodes.rank(bound["weight"]) == 2:
            _replace(node, bound["input"], bound["weight"], bound["bias"])
    elif node.target is torch.addmm:
        _lower_addmm(node)


def _replace(node: Node, input: Node, weight: Node, bias: Node | None, **options: Any) -> None:
    *parameters, folds = folding.unspelled(node, weight, bias)
    nodes.replace(node, linear, input, *parameters, **folds, **options)
    nodes.erase_unused(*(it for it in (weight, bias) if it not in parameters))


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
    if not (calls(folded, "view") and calls(unfolded, "view")):
        return False
    examples = [nodes.example(node) for node in (folded.args[0], folded, product, unfolded)]
    source, rows, result, final = examples
    return (
        source.dtype == rows.dtype
        and result.dtype == final.dtype
        and source.dim() > 0
        and nodes.are_equal(source.shape[-1], rows.shape[-1])
        and nodes.are_equal(final.shape, (*source.shape[:-1], result.shape[-1]))
        and nodes.can_move_to(product, unfolded)
        and nodes.can_move_to(folded, product)
    )


_STORAGE = {
    "torch.nn.modules.linear.Linear": registry.AS_STORED,
    "transformers.pytorch_utils.Conv1D": registry.TRANSPOSED,
}
_ARE_TRANSPOSED = {name: it is registry.TRANSPOSED for name, it in _STORAGE.items()}
_MODULES = {name: partial(_forward, it) for name, it in _ARE_TRANSPOSED.items()}
_TRACED = {name: partial(_traced, it) for name, it in _ARE_TRANSPOSED.items()}
LAYERS = (Layer(linear, _MODULES, _lower, _call, _source, storage=_STORAGE, traced=_TRACED),)
