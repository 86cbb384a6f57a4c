"""What a spelled-out activation, norm, rotation, gate or group of heads looks like in a graph.

A row has a pattern, and a function of the formula's last node and the pattern's named parts. That
gives the function and arguments to put in the formula's place, or None if the tensors don't fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from primcache.kernels.rotary import RANK
from primcache.models.graph import nodes
from primcache.models.graph.matching import Pattern, call, matches, value
from primcache.models.graph.nodes import are_equal, calls, example
from primcache.models.layers import activations
from primcache.models.layers.attention import attention
from primcache.models.layers.decoder import gate, rms_norm, rotary
from primcache.models.layers.linear import linear
from primcache.ops.decoder import GATES

Found = tuple[Any, ...] | None


def _has_rows(node: Any) -> bool:
    form = nodes.form(node)
    return form is not None and form.strides[-1:] == (1,) and form.shape[-1] > 1


def _width(node: Any) -> Any:
    return example(node).shape[-1]


def _is_number(node: Any) -> bool:
    return isinstance(example(node), int | float | torch.SymFloat)


_X = value("x", nodes.is_tensor)

# Activations. With dynamic=True, math.pi is an input: the one float that can't change.
_PI = call("item", value(test=lambda it: it.name.endswith("_math_pi")))
_ROOT = call("_sym_sqrt", call("truediv", 2, _PI)) | math.sqrt(2 / math.pi)
_CUBIC = _ROOT * (_X + 0.044715 * _X**3) | _X * _ROOT * (1 + 0.044715 * _X * _X)
_RAMP = call("relu6", _X + 3)


def _activation(name: str, *parameters: object) -> Callable[..., Found]:
    function = activations.FUNCTIONS[name]
    return lambda last, x: (function, x, *parameters) if nodes.looks_like(x, last) else None


# RMS norms, which are computed in float32 and then rounded.
_WIDE = value("wide", _has_rows)
_SQUARE = _WIDE**2 | _WIDE * _WIDE | call("square", _WIDE)
_NORMALISED = _X * call("rsqrt", call("mean", _SQUARE, (-1,)) + value("eps", _is_number))
_WEIGHT = value("weight", lambda it: nodes.rank(it) == 1 and _has_rows(it))


def _rounded(formula: Pattern) -> Pattern:
    return (call("cast", formula) | formula).named("rounded")


def _narrow(node: Any) -> Any:
    """What a node converts from 16 bits to float32, or else itself."""
    is_widened = nodes.is_cast(node) and example(node).dtype == torch.float32
    return node.args[0] if is_widened and example(node.args[0]).itemsize == 2 else node


def _rms_norm(
    _: Node, x: Node, wide: Node, eps: Any, rounded: Node, weight: Any = None, style: str = "llama"
) -> Found:
    input = _narrow(wide)
    dtype = example(input).dtype
    if example(wide).dtype != torch.float32 or x not in (wide, input):
        return None
    fits = weight is None or (
        example(weight).dtype in (torch.float32, dtype) and are_equal(_width(weight), _width(input))
    )
    return (
        (rms_norm, input, weight, eps, style) if fits and example(rounded).dtype == dtype else None
    )


def _gemmas_norm(last: Node, weight: Node, **parts: Any) -> Found:
    is_wide = example(weight).dtype == torch.float32
    return _rms_norm(last, weight=_narrow(weight), style="gemma", **parts) if is_wide else None


# Rotary embeddings, of all features or of the first ones.
def _turned(x: Pattern) -> Pattern:
    half = value("half", lambda it: it is not None)
    low, high = call("features", x, 0, half), call("features", x, half, None)
    swapped = call("joined_features", -high.named("high"), low.named("low"))
    return ((x * value("cos")).named("straight") + swapped * value("sin")).named("turned")


_CUT = value("cut", lambda it: it is not None)
_FIRST = call("features", value("whole", _has_rows), 0, _CUT).named("x")
_PARTLY_TURNED = call(
    "joined_features", _turned(_FIRST), call("features", value("whole"), _CUT, None)
)


def _rotary(last: Any, x: Node, cos: Any, sin: Any, turned: Any, **parts: Any) -> Found:
    tensors = turned, x, cos, sin
    if not all(map(_has_rows, tensors)) or len({example(it).dtype for it in tensors}) > 1:
        return None
    # The operator lays out its result as eager does with the operands in the usual order.
    straight, whole = parts["straight"], parts.get("whole", x)
    is_usual = (turned.args[0] is straight and straight.args[0] is x) or example(x).is_contiguous()
    fits = (
        are_equal(_width(parts["low"]), _width(parts["high"]))
        and all(are_equal(_width(it), _width(x)) for it in (cos, sin))
        and are_equal(example(turned).shape, example(x).shape)
        and example(x).dim() <= RANK
        and (last is turned or _has_rows(last.args[0][1]))
    )
    return (rotary, whole, cos, sin) if is_usual and fits else None


# Gates, between the results of two linear layers or two parts of one.
def _is_product(node: Any) -> bool:
    if calls(node, "getitem") and calls(node.args[0], *nodes.SPLITS):
        node = node.args[0].args[0]
    return getattr(node, "target", None) is linear


def _gate(_: Node, active: Node, other: Node) -> Found:
    name = activations.epilogue_of(active)
    if name not in GATES or len(active.users) != 1 or not _is_product(active.args[0]):
        return None
    first, second = example(active.args[0]), example(other)
    fits = first.dtype == second.dtype and are_equal(first.shape, second.shape)
    return (gate, active.args[0], other, name) if fits else None


# Attention reads shared heads where they lie, so they need no repeating.
def _repeats_heads(node: Any) -> bool:
    if not calls(node, "reshape") or [nodes.rank(node), nodes.rank(node.args[0])] != [4, 5]:
        return False
    batch, heads, repeats, *rest = example(node.args[0]).shape
    return are_equal(example(node).shape, (batch, heads * repeats, *rest))


def _repeated(name: str) -> Pattern:
    expanded = call("expand", call("unsqueeze", value(name, _has_rows), 2))
    return Pattern("reshape", (expanded,), test=_repeats_heads)


def _grouped_attention(last: Any, key: Node, values: Node) -> Found:
    query = example(last.args[0])
    for shared, repeated in zip((key, values), last.args[1:3], strict=True):
        batch, heads, _, *rest = example(repeated.args[0]).shape
        only_repeats = are_equal(example(shared).shape, (batch, heads, *rest))
        if not (only_repeats and query.dim() == 4):
            return None
        if not are_equal(query.shape[1], example(repeated).shape[1]):
            return None
    is_alike = are_equal(example(key).shape[1], example(values).shape[1])
    return (attention, last.args[0], key, values, *last.args[3:6], True) if is_alike else None


_ACTIVATIONS: tuple[tuple[Pattern, Callable[..., Found]], ...] = (
    (0.5 * _X * (1 + call("tanh", _CUBIC)), _activation("gelu", "tanh")),
    (0.5 * _X * (1 + call("erf", _X / math.sqrt(2))), _activation("gelu", "none")),
    (_X * call("tanh", call("softplus", _X)), _activation("mish")),
    (_X * call("sigmoid", _X), _activation("silu")),
    (_X * _RAMP / 6 | _X * (_RAMP / 6) | _X * call("hardsigmoid", _X), _activation("hardswish")),
    (_RAMP / 6, _activation("hardsigmoid")),
)
_FORMULAS: tuple[tuple[Pattern, Callable[..., Found]], ...] = (
    (_rounded(_NORMALISED * (1 + _WEIGHT)), _gemmas_norm),
    (_WEIGHT * _rounded(_NORMALISED), _rms_norm),
    (_rounded(_NORMALISED), _rms_norm),
    (_PARTLY_TURNED, _rotary),
    (_turned(_X), _rotary),
    (value("active", nodes.is_tensor) * value("other", _is_product), _gate),
    (
        call(attention, value(), _repeated("key"), _repeated("values"), *[value()] * 4),
        _grouped_attention,
    ),
)


def recognise_activations(graph: Graph) -> None:
    """To run before layers are lowered, which would hide the parts of these."""
    _recognise(graph, _ACTIVATIONS)


def recognise_formulas(graph: Graph) -> None:
    _recognise(graph, _FORMULAS)


def _recognise(graph: Graph, rows: tuple[tuple[Pattern, Callable[..., Found]], ...]) -> None:
    # Backwards, so that a formula is found before any that is a part of it.
    for node in reversed(list(graph.nodes)):
        if node.users and nodes.is_inferred(node):
            found = (
                make(node, **it) for pattern, make in rows for it in matches(node, pattern, {})
            )
            any(_replace(node, *call) for call in filter(None, found))


def _replace(last: Node, function: Callable[..., Any], *arguments: Any) -> bool:
    parts: set[Node] = set()
    kept, pending = {it for it in arguments if isinstance(it, Node)}, [last]
    while pending:
        sources = filter(nodes.is_tensor, pending.pop().all_input_nodes)
        pending += (new := set(sources) - kept - parts)
        parts |= new
    if not all(map(nodes.is_pure, parts)) or any(map(nodes.is_excluded, parts)):
        return False
    # What a part has read, or has made, must be the same at the last node.
    if not nodes.can_move_to(min(parts, default=last.prev), last):
        return False
    nodes.replace(last, function, *arguments)
    nodes.erase_unused(*sorted(parts, reverse=True))
    return True
