"""All the times of an LSTM's or a GRU's layer, after the product with its input.

Only a model's layers call it. ``pc_recurrence`` in ``native/api/products.h`` has the layouts.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Meta
from primcache.core.operator import Operand, Operator, Packed, stage_unless_matching
from primcache.kernels import routing
from primcache.kernels.recurrent import Recurrence
from primcache.ops import arguments, fusion

_BLOCK = 16
"""The hidden units whose gates lie together, as a panel each."""


def interleaved(weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> Tensor:
    """The operator's weight, from each direction's ``weight_hh`` and ``bias_hh``."""
    hidden = weights[0].shape[1]
    joined = [
        F.pad(weight, (0, 1)) if bias is None else torch.cat((weight, bias[:, None]), 1)
        for weight, bias in zip(weights, biases, strict=True)
    ]
    by_gate = F.pad(torch.stack(joined).unflatten(1, (-1, hidden)), (0, 0, 0, -hidden % _BLOCK))
    return by_gate.unflatten(2, (-1, _BLOCK)).transpose(1, 2).reshape(-1, hidden + 1)


def _advanced(x: Tensor, h: Tensor, states: Tensor) -> Tensor:
    """The next states, from the products with the input and with the hidden state, by gate."""
    first, second = (x[:2] + h[:2]).sigmoid()
    if len(states) == 1:
        fresh = (x[2] + first * h[2]).tanh()
        return ((states[0] - fresh) * second + fresh)[None]
    cell = second * states[1] + first * (x[2] + h[2]).tanh()
    return torch.stack(((x[3] + h[3]).sigmoid() * cell.tanh(), cell))


def _by_torch(gates: Tensor, weight: Tensor, states: Tensor, batch_sizes: Tensor | None) -> Tensor:
    kinds, directions, batch, hidden = states.shape
    blocks = weight.reshape(directions, -1, kinds + 2, _BLOCK, hidden + 1)
    weights = blocks.transpose(1, 2).flatten(2, 3)[:, :, :hidden].mT
    sizes = [batch] * (len(gates) // batch) if batch_sizes is None else batch_sizes.tolist()
    times = list(zip(itertools.accumulate(sizes), sizes, strict=True))
    output, states = gates.new_empty(len(gates), directions, hidden), states.clone()
    for direction in range(directions):
        for end, rows in reversed(times) if direction else times:
            x = gates[end - rows : end].reshape(rows, directions, -1, hidden)[:, direction]
            live = states[:, direction, :rows]
            h = F.pad(live[0], (0, 1), value=1) @ weights[direction]
            live.copy_(_advanced(x.transpose(0, 1), h, live))
            output[end - rows : end, direction] = live[0]
    return torch.cat((output.flatten(1), states.reshape(-1, directions * hidden)))


def _problem(
    threads: int, gates: Operand, weight: Operand, states: Operand, batch_sizes: Operand
) -> Recurrence:
    """The caller answers for the values of `batch_sizes`."""
    if not isinstance(weight, Packed):
        raise Unsupported("unimplemented", "the weight is not packed")
    gates, states = arguments.tensor(gates), arguments.tensor(states)
    if {fusion.require_one_dtype(gates, weight.values, states), weight.stored} != {FLOAT32}:
        raise Unsupported("dtype", "a recurrence is computed only in float32")
    require((len(gates.shape), len(states.shape)) == (2, 4), "an operand has the wrong rank")
    (kinds, directions, batch, hidden), rows = states.shape, gates.shape[0]
    if not rows or not states.numel:
        raise Unsupported("empty")
    panels = directions * (kinds + 2)
    fits = gates.shape[1] == panels * hidden and max(kinds, directions) <= 2
    padded = panels * (hidden + -hidden % _BLOCK), hidden + 1
    require(fits and weight.values.shape == padded, "the operands' sizes differ")
    sizes = None if batch_sizes is None else arguments.tensor(batch_sizes)
    require(sizes.dtype.name == "int64" if sizes else rows % batch == 0, "the times don't fit")
    stages = tuple(
        meta and stage_unless_matching(meta, Meta.dense(meta.shape, meta.dtype))
        for meta in (gates, None, states, sizes)
    )
    result = Meta.dense((rows + kinds * batch, directions * hidden), FLOAT32)
    return Recurrence(weight, kinds == 2, directions, stages, result, threads)


RECURRENCE = Operator(
    name="recurrence",
    family="dense",
    operands=("input", "weight", "states", "batch_sizes?"),
    attributes={},
    reference=_by_torch,
    problem=_problem,
    candidates=routing.of("recurrence"),
    gradient=None,
)
OPERATORS = (RECURRENCE,)
