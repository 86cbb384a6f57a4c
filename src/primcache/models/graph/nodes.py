"""Questions about single nodes of a Dynamo graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from primcache.core.dtypes import FLOATS
from primcache.core.layout import Meta
from primcache.models.frozen import FrozenWeight
from primcache.pytorch import compat
from primcache.pytorch.tensors import dtype_of

_NAMESPACES = (torch, F, compat.native_functions, operator)

SPLITS = ("split", "split_with_sizes", "chunk", "unbind")
DROPOUTS = {"dropout": None, "dropout1d": 3, "dropout2d": 4, "dropout3d": 5}
"""With the rank, if not any, of the tensors that each gives back as they are when it is idle."""

_WITH_INPLACE = {
    **dict.fromkeys(("relu", "relu6", "silu", "mish", "hardswish", "hardsigmoid"), 1),
    **{"leaky_relu": 2, "elu": 2, "hardtanh": 3},
}
"""The position of ``inplace`` among the arguments of each function that has it."""

# Operators that write to nothing and switch no mode, unless they get inplace=True or out=.
_PURE = (
    *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "_sym_sqrt", "getitem"),
    *("item", "size", "Size", "view", "reshape", "transpose", "permute", "contiguous", "flatten"),
    *("split", "split_with_sizes", "chunk", "unsqueeze", "expand", "numel", "tensor", "arange"),
    *("neg", "square", "mean", "rsqrt", "sqrt", "erf", "to", "float", "type_as", "zeros", "cat"),
    *("sym_sum", "sym_max", "sym_min", "squeeze", "unbind", "clone", "pad", "_weight_norm"),
    *("gelu", "sigmoid", "tanh", "softplus", "clamp", "clip", "clamp_min", "clamp_max"),
    *("softmax", "matmul", "layer_norm", "group_norm", "zeros_like", "masked_fill", "all", "ne"),
    *("linear", "conv1d", "conv2d", "conv3d", "max_pool2d", "avg_pool2d", "interpolate"),
    *("adaptive_avg_pool2d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("narrow", "view_as", "reshape_as", "expand_as"),
    *_WITH_INPLACE,
)


def calls(node: object, *names: str) -> bool:
    """Whether a node calls the torch function, tensor method or Python operator of such a name."""
    if not isinstance(node, Node):
        return False
    if node.op == "call_method":
        return node.target in names
    return node.op == "call_function" and id(node.target) in _functions_named(names)


@functools.cache
def _functions_named(names: tuple[str, ...]) -> dict[int, object]:
    """By identity, since a node's target need have no hash."""
    found = (getattr(space, name, None) for name in names for space in _NAMESPACES)
    return {id(function): function for function in found}


def function_of(node: Node) -> Callable[..., Any]:
    """What a node calls, be it a function or a tensor's method."""
    return node.target if callable(node.target) else getattr(Tensor, node.target)


def bind(node: Node, *required: str, **defaults: Any) -> dict[str, Any] | None:
    """A node's arguments by name, or None if it has others, such as ``out=``."""
    names = (*required, *defaults)
    bound = {**defaults, **dict(zip(names, node.args, strict=False)), **node.kwargs}
    return bound if len(node.args) <= len(names) and bound.keys() == set(names) else None


def example(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def hint(value: Any) -> Any:
    """What a symbolic number was while tracing. Unlike ``int()``, this adds no guard."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def form(node: object) -> Meta | None:
    """How a plain CPU tensor looked while tracing. Sizes may change later; the rest is guarded."""
    value = example(node)
    if not isinstance(node, Node):
        return _form_of(value)
    known = node.meta.get("form")
    if known is None or known[0] is not value:
        known = node.meta["form"] = value, _form_of(value)
    return known[1]


def _form_of(value: Any) -> Meta | None:
    if not compat.is_fake(value) or value.device.type != "cpu":
        return None
    if value.layout != torch.strided or value.is_nested or not value.is_floating_point():
        return None
    shape, strides = tuple(map(hint, value.shape)), tuple(map(hint, value.stride()))
    return None if None in shape or None in strides else Meta(shape, strides, dtype_of(value.dtype))


def rank(node: object) -> int | None:
    meta = form(node)
    return meta and len(meta.shape)


def is_tensor(node: object) -> bool:
    return isinstance(example(node), Tensor)


def is_strided(node: object) -> bool:
    """Whether it is a plain CPU tensor, of any dtype."""
    value = example(node)
    is_cpu = compat.is_fake(value) and value.device.type == "cpu"
    return is_cpu and value.layout == torch.strided and not value.is_nested


def is_frozen(node: object) -> bool:
    return type(example(node)) is FrozenWeight


def is_excluded(node: Node) -> bool:
    """Whether it belongs to a module that `optimize` was told to leave alone."""
    return "is_excluded" in node.meta


def is_inferred(node: Node) -> bool:
    """Whether a node gives a tensor that kernels could compute, and that needs no gradient."""
    result = form(node)
    if result is None or result.dtype not in FLOATS or is_excluded(node):
        return False
    return not example(node).requires_grad


def looks_like(node: Node, other: Node) -> bool:
    first, second = form(node), form(other)
    return first is not None and second is not None and first.matches(second)


def are_equal(first: Any, second: Any) -> bool:
    """Whether two sizes, or two shapes, are equal in every call that the graph will get."""
    # This brings in sympy, which `optimize` has no use for.
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(first, second))


def shares_memory(node: object, other: object) -> bool:
    return compat.storage_id(example(node)) == compat.storage_id(example(other))


def is_cast(node: Any) -> bool:
    """Whether a node changes nothing but, perhaps, the dtype of a floating-point tensor."""
    if not (calls(node, "to", "float", "type_as") and form(node) and form(node.args[0])):
        return False
    asks_for_more = any(isinstance(value, bool) for value in node.args)
    return node.kwargs.keys() <= {"dtype", "device"} and not asks_for_more


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def writes(node: Node) -> bool:
    """Whether an operator that is otherwise pure has been asked to write in place."""
    return bool(node.kwargs.get("inplace")) or "out" in node.kwargs or has_inplace_flag(node)


def inplace_position(node: Node) -> int | None:
    if not calls(node, *_WITH_INPLACE):
        return None
    return next(at for name, at in _WITH_INPLACE.items() if calls(node, name))


def has_inplace_flag(node: Node) -> bool:
    """Whether a node is an activation that was called with ``inplace=True``."""
    at = inplace_position(node)
    return at is not None and any((*node.args[at:], node.kwargs.get("inplace")))


def is_pure(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr") or node.meta.get("is_primcache"):
        return True
    if calls(node, "batch_norm"):
        return inference_batch_norm(node) is not None
    return calls(node, *_PURE) and not writes(node)


def can_move_to(node: Node, later: Node) -> bool:
    """Whether a node would read the same values, in the same modes, at a later node's place."""
    between = node.next
    while between is not later:
        if not is_pure(between):
            return False
        between = between.next
    return True


def have_same_modes(node: Node, later: Node) -> bool:
    """Whether gradients, autocast and the like are set alike at two places, whatever is written."""
    between = node
    while between is not later:
        # Dynamo records a switch as the call of a function that computes nothing.
        computes = isinstance(example(between), Tensor | torch.SymInt | torch.SymBool | tuple)
        if between.op == "call_function" and not (computes or is_pure(between)):
            return False
        between = between.next
    return True


def has_uncertain_layout(node: Node) -> bool:
    """Whether images that are dense in both orders may have other strides than a new tensor's.

    With one channel or one position, the strides move no element. They still decide the layout
    of a later operator's result, and torch's operators differ in whether they pass them on.
    """
    result = form(node)
    if result is None or len(result.shape) < 3:
        return False
    if result.shape[1] != 1 and math.prod(result.shape[2:]) != 1:
        return False
    forms = filter(None, map(form, (node, *node.all_input_nodes)))
    return any(it.strides != Meta.dense(it.shape, it.dtype).strides for it in forms)


def inference_batch_norm(node: Node) -> dict[str, Any] | None:
    if node.target is not F.batch_norm:
        return None
    statistics = ("input", "running_mean", "running_var")
    bound = bind(node, *statistics, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5)
    return bound if bound and bound["training"] is False else None


def replace(old: Node, function: Callable[..., Any], *positional: Any, **named: Any) -> Node:
    """Puts a call of one of primcache's pure functions in a node's place."""
    with old.graph.inserting_before(old):
        new = old.graph.call_function(function, positional, named)
    new.meta = {**old.meta, "is_primcache": True}
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    return new


def erase_unused(*nodes: Any) -> None:
    for node in nodes:
        if isinstance(node, Node) and not node.users and not compat.is_erased(node):
            node.graph.erase_node(node)
