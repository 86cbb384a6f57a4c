"""Softmax and matrix products of a compiled model, and the arithmetic between its layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.layer import Layer, layer_of
from primcache.ops import products
from primcache.ops.binary import ADD, DIV, SUB
from primcache.ops.decoder import SCALE
from primcache.ops.softmax import LOG_SOFTMAX, SOFTMAX

_IN_PROGRAMS = (
    *("add", "mul", "cat", "view", "reshape", "transpose", "permute", "contiguous", "getitem"),
    *("flatten", "squeeze", "unsqueeze", *nodes.SPLITS),
    *("narrow", "view_as", "reshape_as", "expand_as"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
)


def _are_like(result: Node, *operands: Any) -> bool:
    """Whether they are plain tensors of the result's dtype, and none is empty."""
    forms = map(nodes.form, (result, *operands))
    dtypes = {form.dtype if form and form.numel else None for form in forms}
    return len(dtypes - {None}) == len(dtypes) == 1


def _lower_softmax(node: Node) -> None:
    for name, layer in _SOFTMAXES.items():
        if calls(node, name) and nodes.is_inferred(node):
            # Only torch.nn.functional's has a third argument before the dtype.
            is_functional = getattr(node.target, "__module__", "") == "torch.nn.functional"
            hidden = {"_stacklevel": 3} if is_functional else {}
            bound = nodes.bind(node, "input", "dim", **hidden, dtype=None)
            if bound and type(bound["dim"]) is int and _are_like(node, bound["input"]):
                nodes.replace(node, layer.function, bound["input"], None, None, bound["dim"], None)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    return products.matmul(input, other)


def _lower_matmul(node: Node) -> None:
    is_plain = calls(node, "matmul", "bmm", "mm") and len(node.args) == 2 and not node.kwargs
    if is_plain and nodes.is_inferred(node) and _are_like(node, *node.args):
        nodes.replace(node, matmul, *node.args)


def _follows_a_layer(node: Node) -> bool:
    """Elsewhere torch is as fast, and a call of ours would join no program."""
    seen, pending = {node}, [node]
    while pending:
        sources = set(filter(nodes.is_tensor, pending.pop().all_input_nodes)) - seen
        if any(source.meta.get("is_primcache") for source in sources):
            return True
        seen |= sources
        pending += (source for source in sources if calls(source, *_IN_PROGRAMS))
    return False


def _lower_arithmetic(node: Node) -> None:
    """What ``programs/glue.py`` leaves: it has the sums and products of two tensors."""
    if not calls(node, "add", "sub", "mul", "div", "truediv") or len(node.args) != 2 or node.kwargs:
        return
    tensors = [*filter(nodes.is_tensor, node.args)]
    if not (nodes.is_inferred(node) and _follows_a_layer(node) and _are_like(node, *tensors)):
        return
    if scaled := scaling_of(node):
        nodes.replace(node, scale, *scaled)
    elif calls(node, "sub"):
        nodes.replace(node, _SUB.function, *node.args, 1)
    elif calls(node, "div", "truediv"):
        nodes.replace(node, _DIV.function, *node.args, None)
    elif calls(node, "add") and len(tensors) == 1:
        nodes.replace(node, _ADD.function, *node.args, 1)


def scaling_of(node: Any) -> tuple[Node, float] | None:
    """The tensor and the factor, if a node multiplies or divides a tensor by a constant."""
    if node.target is scale:
        return node.args
    if not calls(node, "mul", "div", "truediv") or len(node.args) != 2 or node.kwargs:
        return None
    is_product = calls(node, "mul")
    input, number = node.args[::-1] if is_product and nodes.is_tensor(node.args[1]) else node.args
    # Within these bounds, float32 holds both the number and its inverse.
    if type(number) not in (int, float) or not 1e-30 < abs(number) < 1e30:
        return None
    return input, float(number) if is_product else 1 / number


_SOFTMAXES = {op.name: layer_of(op) for op in (SOFTMAX, LOG_SOFTMAX)}
_ADD, _SUB, _DIV = map(layer_of, (ADD, SUB, DIV))
_SCALE = layer_of(SCALE, lower=_lower_arithmetic, is_own=True)
scale = _SCALE.function
LAYERS = (
    _SOFTMAXES["softmax"]._replace(lower=_lower_softmax),
    _SOFTMAXES["log_softmax"],
    Layer(matmul, lower=_lower_matmul, call=lambda _, *operands: (products.MATMUL, operands, ())),
    _ADD,
    _SUB,
    _DIV,
    _SCALE,
)
