"""LSTM and GRU: for each layer, one product with the input at all times, and then the recurrence.

A module runs torch's own ``forward``, which checks and arranges the arguments. Only its call of
``torch.lstm`` or ``torch.gru`` is ours, as it is in a graph.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from primcache.core import settings
from primcache.core.errors import Unsupported, require
from primcache.core.front import front
from primcache.models.graph import nodes
from primcache.models.layers.layer import Layer, reads_afresh
from primcache.models.weights import registry
from primcache.models.weights.registry import Derivation, Entry
from primcache.ops.products import LINEAR
from primcache.ops.recurrent import RECURRENCE, interleaved
from primcache.pytorch.compat import hidden_from_dynamo, is_dynamo_loaded
from primcache.pytorch.dispatch import route
from primcache.pytorch.fallback import fall_back

# Both take each direction's weight, and then each one's bias.
_OF_INPUT = Derivation(
    lambda *tensors: torch.cat(tensors[: len(tensors) // 2]),
    lambda *tensors: None if tensors[-1] is None else torch.cat(tensors[len(tensors) // 2 :]),
)
_OF_HIDDEN = Derivation(
    lambda *tensors: interleaved(tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :])
)


class _Network(NamedTuple):
    """The arguments of ``torch.lstm`` or ``torch.gru``, in either of their forms."""

    input: Tensor
    batch_sizes: Tensor | None
    states: Sequence[Tensor]
    parameters: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool
    is_batch_first: bool = False

    @classmethod
    def of(cls, input: Tensor, *rest: Any) -> _Network:
        given: Any = (None, *rest) if isinstance(rest[2], bool) else rest
        batch_sizes, states, *others = given
        return cls(input, batch_sizes, [states] if isinstance(states, Tensor) else states, *others)

    @property
    def directions(self) -> int:
        return 1 + self.is_bidirectional


def _require_ours(network: _Network) -> None:
    input, states, parameters = network.input, network.states, network.parameters
    tensors = (*parameters, input, *states)
    if reads_afresh(*tensors):
        raise Unsupported("autograd")
    if not all(map(front.is_plain, tensors)):
        raise Unsupported("subclass" if input.is_cpu else "device")
    if any(each.dtype != torch.float32 for each in tensors) or torch.is_autocast_enabled("cpu"):
        raise Unsupported("dtype", "a recurrence is computed only in float32")
    if not input.numel():
        raise Unsupported("empty")
    require(not settings.current().keeps_to_onednn, "oneDNN's recurrences are not used")
    require(not (network.is_training and network.dropout), "dropout in training")
    count = network.layers * network.directions
    require(len(parameters) == count * (4 if network.has_biases else 2), "a projection")
    if network.batch_sizes is None:
        require(input.dim() == 3, "the input has the wrong rank")
        batch = input.shape[0 if network.is_batch_first else 1]
    else:
        require(network.batch_sizes.dim() == 1, "the batch sizes are no list")
        sizes = network.batch_sizes.tolist()
        is_sorted = all(a >= b > 0 for a, b in itertools.pairwise([*sizes, 1]))
        fits = input.dim() == 2 and sum(sizes) == len(input)
        require(is_sorted and fits, "the batch sizes don't fit the input")
        batch = sizes[0]
    hidden = parameters[1].shape[-1]
    require(all(it.shape == (count, batch, hidden) for it in states), "the states don't fit")
    gates, each = (len(states) + 2) * hidden, len(parameters) // count
    for index, parameter in enumerate(parameters):
        inputs = (
            input.shape[-1] if index < each * network.directions else hidden * network.directions
        )
        wanted = ((gates, inputs), (gates, hidden), (gates,), (gates,))[index % each]
        require(parameter.shape == wanted, "a parameter has the wrong shape")
        require(type(parameter) is nn.Parameter, "a weight is computed for each call")


def _packed(network: _Network, layer: int, derivation: Derivation) -> Entry:
    each = len(network.parameters) // network.layers
    own = network.parameters[layer * each : (layer + 1) * each]
    first, step = derivation is _OF_HIDDEN, each // network.directions
    biases = own[first + 2 :: step] if network.has_biases else [None] * network.directions
    entry = registry.current(derivation, (*own[first::step], *biases))
    if entry is None:
        raise Unsupported("unimplemented", "the weights must be read afresh")
    return entry


def _unrolled(network: _Network, entries: Sequence[tuple[Entry, Entry]]) -> tuple[Tensor, ...]:
    by_time = network.input.transpose(0, 1) if network.is_batch_first else network.input
    rows = by_time.flatten(0, -2)
    count, last = len(rows), []
    first = torch.stack(tuple(network.states)).split(network.directions, 1)
    for (of_input, of_hidden), states in zip(entries, first, strict=True):
        gates = route(LINEAR, (rows, of_input.weight, of_input.bias, None), (None,), None, False)
        operands = gates, of_hidden.weight, states.contiguous(), network.batch_sizes
        result = route(RECURRENCE, operands, (), None, False)
        rows = result[:count]
        last.append(result[count:].view(states.shape))
    output = rows.view(*by_time.shape[:-1], -1)
    output = output.transpose(0, 1) if network.is_batch_first else output
    return output, *(torch.cat(kind) for kind in zip(*last, strict=True))


def recurrent(name: str, *arguments: Any) -> Any:
    """``torch.lstm`` or ``torch.gru``, by that name."""
    network = _Network.of(*arguments)
    try:
        _require_ours(network)
        entries = [
            (_packed(network, layer, _OF_INPUT), _packed(network, layer, _OF_HIDDEN))
            for layer in range(network.layers)
        ]
    except Unsupported as error:
        refusal = error.reason, error.detail
    else:
        return _unrolled(network, entries)
    whole = dataclasses.replace(RECURRENCE, reference=lambda *_: getattr(torch, name)(*arguments))
    operands = network.input, network.parameters[1], network.states[0], network.batch_sizes
    return fall_back(whole, operands, (), None, False, refusal)


class _Redirection(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, positional: Any = (), named: Any = None
    ) -> Any:
        if function in (torch.lstm, torch.gru) and not named:
            return recurrent(function.__name__, *positional)
        return function(*positional, **named or {})


def _redirected(module: Any, *positional: Any, **named: Any) -> Any:
    with _Redirection():
        return module._primcache_original.forward(module, *positional, **named)


_hidden = hidden_from_dynamo(_redirected)


def _forward(*positional: Any, **named: Any) -> Any:
    """Where Dynamo has given up on the module, it would still trace all that this calls."""
    run = _hidden if is_dynamo_loaded() else _redirected
    return run(*positional, **named)


def _lower(node: Node) -> None:
    """Only nodes that give a tensor come here, so it starts from one of the call's results."""
    call = node.args[0] if nodes.calls(node, "getitem") else None
    for name in ("lstm", "gru"):
        if isinstance(call, Node) and nodes.calls(call, name) and not call.kwargs:
            nodes.replace(call, recurrent, name, *call.args)
            return


_MODULES = {f"torch.nn.modules.rnn.{name}": _forward for name in ("LSTM", "GRU")}
LAYERS = (Layer(recurrent, _MODULES, _lower, takes_any_call=True),)
