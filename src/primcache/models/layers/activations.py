"""Activations: the modules that `optimize` takes, and every spelling of them in a graph."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch.fx import Node

from primcache.core.operator import Operator
from primcache.models.graph import nodes
from primcache.models.graph.nodes import calls
from primcache.models.layers.layer import Forward, layer_of, method_defined_as
from primcache.ops import fusion
from primcache.ops.activations import HARDTANH, OPERATORS, RELU, RELU6, elu, gelu, mish, softplus

_TORCH, _TRANSFORMERS = "torch.nn.modules.activation", "transformers.activations"


def _keeps_its_act(module: Any) -> bool:
    """Some of transformers' classes only call ``act``: torch's function, or their own formula."""
    usual = next(filter(None, (_ACTS.get(base.__name__) for base in type(module).__mro__)), None)
    if usual is None:
        return True
    act = module.act
    if type(act) is partial and not act.args and act.keywords == {"approximate": "tanh"}:
        act = act.func, "tanh"
    return (method_defined_as(act, module) or act) in usual


_ACTS = {
    "GELUActivation": (F.gelu, f"{_TRANSFORMERS}.GELUActivation._gelu_python"),
    "GELUTanh": ((F.gelu, "tanh"), f"{_TRANSFORMERS}.GELUTanh._gelu_tanh_python"),
    "MishActivation": (F.mish, f"{_TRANSFORMERS}.MishActivation._mish_python"),
}

_MODULES: dict[str, dict[str, Forward]] = {
    "elu": {f"{_TORCH}.ELU": lambda it, input: elu(input, it.alpha, it.inplace)},
    "gelu": {
        f"{_TORCH}.GELU": lambda it, input: gelu(input, it.approximate),
        f"{_TRANSFORMERS}.GELUActivation": lambda _, input: gelu(input),
        **{
            f"{_TRANSFORMERS}.{name}": lambda _, input: gelu(input, "tanh")
            for name in ("GELUTanh", "NewGELUActivation", "FastGELUActivation")
        },
    },
    "mish": {
        f"{_TORCH}.Mish": lambda it, input: mish(input, it.inplace),
        f"{_TRANSFORMERS}.MishActivation": lambda _, input: mish(input),
    },
    "softplus": {f"{_TORCH}.Softplus": lambda it, input: softplus(input, it.beta, it.threshold)},
}
"""On their own, the other activations are as fast in torch."""

_BY_NAME = {op.name: op for op in OPERATORS}
_CLAMPS = {
    "clamp": {"min": None, "max": None},
    "clip": {"min": None, "max": None},
    "clamp_min": {"min": None},
    "clamp_max": {"max": None},
}
_NAMES = (*_BY_NAME, *_CLAMPS)
_NAMED_BOUNDS = {(0, 6): RELU6, (0, math.inf): RELU}


def activation_of(node: Node) -> tuple[Operator, tuple[Any, ...]] | None:
    """The operator, with its parameters, that a node applies to its first argument."""
    if node.target in _BY_FUNCTION:
        return _BY_FUNCTION[node.target], node.args[1:]
    if not (calls(node, *_NAMES) and node.args) or nodes.writes(node):
        return None
    name = next(name for name in _NAMES if calls(node, name))
    op = _BY_NAME.get(name, HARDTANH)
    defaults = _CLAMPS.get(name) or dict(
        zip(op.attributes, fusion.ACTIVATIONS[name][1], strict=True)
    )
    bound = nodes.bind(node, "input", **defaults, inplace=False)
    if not bound or any(nodes.is_tensor(bound[each]) for each in defaults):
        return None
    parameters = tuple(bound[each] for each in defaults)
    if name in _CLAMPS:
        low, high = bound.get("min"), bound.get("max")
        parameters = -math.inf if low is None else low, math.inf if high is None else high
    if op is HARDTANH and parameters in _NAMED_BOUNDS:
        return _NAMED_BOUNDS[parameters], ()
    return op, parameters


def epilogue_of(node: Node) -> str | None:
    """The value of ``activation=`` that does what a node does to its first argument."""
    if (found := activation_of(node)) is None:
        return None
    plain = (name for name, known in fusion.ACTIVATIONS.items() if known == found)
    return next(plain, None) or fusion.spelled(found[0].name, *found[1])


def _lower(node: Node) -> None:
    found = activation_of(node)
    if not (found and nodes.is_inferred(node) and nodes.form(node.args[0])):
        return
    op, parameters = found
    numbers = [nodes.hint(nodes.example(it)) for it in parameters if not isinstance(it, str)]
    # Any kernel takes what float16 holds.
    are_taken = all(it is not None and abs(it) <= 65504 for it in numbers)
    if are_taken and (op is not HARDTANH or numbers == sorted(numbers)):
        nodes.replace(node, FUNCTIONS[op.name], node.args[0], *parameters)


LAYERS = tuple(
    layer_of(
        op,
        modules=_MODULES.get(op.name, {}),
        lower=_lower if op is RELU else None,  # one look at a node serves them all
        is_intact=_keeps_its_act if op.name in ("gelu", "mish") else None,
    )
    for op in OPERATORS
)
FUNCTIONS = {op.name: layer.function for op, layer in zip(OPERATORS, LAYERS, strict=True)}
_BY_FUNCTION: dict[object, Operator] = {FUNCTIONS[op.name]: op for op in OPERATORS}
