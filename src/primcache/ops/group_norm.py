"""group_norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Gradient, Operand, Operator, Saved
from primcache.kernels import routing
from primcache.kernels.group_norm import GroupNorm
from primcache.ops import arguments
from primcache.ops.normalization import in_suggested_format, require_epsilon
from primcache.ops.recomputation import gradients_of
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call


def _problem(
    threads: int,
    input: Operand,
    weight: Operand,
    bias: Operand,
    groups: int,
    eps: Any,
    order: Dims | None = None,
) -> GroupNorm:
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    require(len(source.shape) > 1, "the input has no channels")
    require(groups > 0, "there is no group")
    channels = source.shape[1]
    require(channels % groups == 0, "the channels don't fall into groups")
    require(source.numel != groups, "each group is one element of one image")
    weight, bias = (None if given is None else arguments.tensor(given) for given in (weight, bias))
    parameters: list[Meta] = [meta for meta in (weight, bias) if meta]
    require(all(meta.shape == (channels,) for meta in parameters), "a parameter's shape differs")
    dtypes = {meta.dtype for meta in parameters}
    if not (dtypes <= {source.dtype} or dtypes == {FLOAT32}):
        raise Unsupported("dtype", "the operands' dtypes differ")
    result = Meta.dense(source.shape, source.dtype, order) if order else in_suggested_format(source)
    return GroupNorm(source, weight, bias, groups, require_epsilon(eps), result, threads)


def _backward(gradient: Tensor, saved: Saved) -> Sequence[Tensor | None]:
    input, weight, _ = saved.operands
    groups, eps = saved.attributes

    def normalise(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        # torch's channels-last kernels are less accurate, and crash if the input needs no gradient.
        return F.group_norm(input.contiguous(), groups, weight, bias, eps)

    # No gradient depends on the values of the bias.
    like = input if weight is None else weight
    bias = like.new_zeros(input.shape[1]) if saved.wanted[2] else None
    if bias is not None and weight is None:
        weight = like.new_ones(input.shape[1])
    return gradients_of(normalise, (input, weight, bias), saved.wanted, gradient)


GROUP_NORM = Operator(
    name="group_norm",
    family="norm",
    operands=("input", "weight?", "bias?"),
    attributes={"num_groups": "int", "eps": "float"},
    reference=lambda input, weight, bias, groups, eps: F.group_norm(
        input, groups, weight, bias, eps
    ),
    problem=_problem,
    candidates=routing.of("group_norm"),
    gradient=Gradient(_backward, reads=((0, 1),) * 3),
    takes_order=True,
)
OPERATORS = (GROUP_NORM,)


def group_norm(
    input: Kind,
    num_groups: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
) -> Kind:
    """``torch.nn.functional.group_norm``."""
    attributes = arguments.integer("num_groups", num_groups), arguments.scalar("eps", eps)
    return call(GROUP_NORM, (input, weight, bias), attributes)
