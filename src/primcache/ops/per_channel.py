"""batch_norm, instance_norm and prelu."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Meta, channels_last_order, elementwise_result
from primcache.core.operator import Operand, Operator
from primcache.kernels import routing
from primcache.kernels.group_norm import GroupNorm
from primcache.kernels.per_channel import PerChannel
from primcache.ops import arguments, fusion
from primcache.ops.normalization import require_epsilon, suggested_order
from primcache.ops.recomputation import by_recomputation
from primcache.pytorch import arrays
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.compat import is_any_autocast_enabled
from primcache.pytorch.dispatch import call
from primcache.pytorch.fallback import fall_back, needs_gradient
from primcache.pytorch.tracing import trace


def _norm(threads: int, input: Operand, *rest: Any) -> PerChannel:
    """A batch norm by running statistics."""
    source = arguments.tensor(input)
    arguments.require_floating(source.dtype)
    rank = len(source.shape)
    require(rank > 1, "the input has no channels")
    parameters = [None if given is None else arguments.tensor(given) for given in rest[:3]]
    for meta, count in zip(parameters, (1, 1, 2), strict=True):
        require(not meta or meta.shape == (count * source.shape[1],), "a parameter's shape differs")
    dtypes = {meta.dtype for meta in parameters if meta}
    if not (dtypes <= {source.dtype} or dtypes == {FLOAT32}):
        raise Unsupported("dtype", "the operands' dtypes differ")
    weight, bias, statistics = parameters
    is_first = source.is_dense_in(range(rank))
    is_last = rank in (4, 5) and source.is_dense_in(channels_last_order(rank))
    order = channels_last_order(rank) if is_last else suggested_order(source)
    result = Meta.dense(source.shape, source.dtype, None if is_first else order)
    folds = (is_first or is_last) and all(meta.is_dense_in((0,)) for meta in parameters if meta)
    epsilon = require_epsilon(rest[3])
    return PerChannel(source, weight, bias, statistics, epsilon, folds, result, threads)


def _instance_norm(threads: int, *given: Any) -> PerChannel | GroupNorm:
    norm = _norm(threads, *given)
    source, weight, bias, statistics, epsilon, *_ = norm
    require(len(source.shape) > 2, "the input has no positions")
    result = Meta.dense(source.shape, source.dtype)
    if statistics:
        if not weight and statistics.dtype != source.dtype:  # torch then casts the statistics
            raise Unsupported("dtype", "the operands' dtypes differ")
        return norm._replace(result=result, folds_mean=True)
    require(max(source.shape[2:]) != 1, "each channel has one position")
    return GroupNorm(source, weight, bias, source.shape[1], epsilon, result, threads)


def _norm_reference(
    function: Callable[..., Tensor], input: Tensor, weight: Any, bias: Any, both: Any, eps: float
) -> Tensor:
    mean, variance = (None, None) if both is None else both.detach().unflatten(0, (2, -1))
    return function(input, mean, variance, weight, bias, both is None, 0.0, eps)


def _norm_operator(name: str, statistics: str, problem: Callable[..., Any], rows: str) -> Operator:
    """A call has at most four operands, so the last has the means and then the variances."""
    reference = partial(_norm_reference, getattr(F, name))
    return Operator(
        name=name,
        family="channels",
        operands=("input", "weight?", "bias?", statistics),
        attributes={"eps": "float"},
        reference=reference,
        problem=problem,
        candidates=routing.of(rows),
        gradient=by_recomputation(reference, reads=((0, 1, 3),) * 3),
    )


def _prelu(threads: int, input: Operand, weight: Operand) -> PerChannel:
    source, slopes = arguments.tensor(input), arguments.tensor(weight)
    dtype, rank = fusion.require_one_dtype(source, slopes), len(source.shape)
    channels = source.shape[1] if rank > 1 else 1
    require(slopes.shape in ((), (1,), (channels,)), "the weight doesn't suit the channels")
    shape = (1, slopes.numel, *[1] * rank)[:rank]
    strides = (0, *slopes.strides, *[0] * rank)[:rank]
    result = elementwise_result(source.shape, dtype, [source, Meta(shape, strides, dtype)])
    return PerChannel(source, slopes, None, None, 0.0, False, result, threads)


BATCH_NORM = _norm_operator("batch_norm", "statistics", _norm, "batch_norm and prelu")
INSTANCE_NORM = _norm_operator("instance_norm", "statistics?", _instance_norm, "instance_norm")
PRELU = Operator(
    name="prelu",
    family="prelu",
    operands=("input", "weight"),
    attributes={},
    reference=F.prelu,
    problem=_prelu,
    candidates=routing.of("batch_norm and prelu"),
    gradient=by_recomputation(F.prelu, reads=((0, 1),) * 2),
)
OPERATORS = BATCH_NORM, INSTANCE_NORM, PRELU

_AS_IN_TORCH = {
    op.name: replace(
        op,
        operands=("input", "running_mean?", "running_var?", "weight?", "bias?"),
        attributes={"training": "bool", "momentum": "float", "eps": "float"},
        reference=getattr(F, op.name),
        gradient=None,
    )
    for op in (BATCH_NORM, INSTANCE_NORM)
}


def _left_to_torch(op: Operator, operands: Sequence[Any], options: Any, out: Any) -> Tensor:
    """torch updates copies of the running statistics, so that a refused call changes nothing."""
    input, mean, variance, weight, bias = operands
    op, updates = _AS_IN_TORCH[op.name], options[0]
    copies = [each.clone() if isinstance(each, Tensor) else each for each in (mean, variance)]
    given = input, *copies, weight, bias
    if torch.compiler.is_compiling():
        result = trace(op, given, options, out, False)
    else:
        why = "no kernel is for training" if updates else "the running statistics are unusual"
        result = fall_back(op, given, options, out, False, ("unimplemented", why))
    for statistic, copy in zip((mean, variance), copies, strict=True):
        if updates and statistic is not None:
            # As in torch, a graph that has saved the statistic doesn't count this as a write.
            statistic.data.copy_(copy.detach())
    return result


def can_be_joined(mean: Any, variance: Any) -> bool:
    if not (isinstance(mean, Tensor) and isinstance(variance, Tensor)):
        return False
    is_alike = mean.shape == variance.shape and mean.dtype == variance.dtype
    return is_alike and mean.dim() == 1 and not (mean.requires_grad or variance.requires_grad)


def joined(mean: Tensor, variance: Tensor) -> Tensor:
    """The operand with both. Autocast's ``cat`` refuses the 16-bit dtype that is not its own."""
    if not is_any_autocast_enabled():
        return torch.cat((mean, variance))
    with torch.autocast("cpu", enabled=False):
        return torch.cat((mean, variance))


def _normalise(op: Operator, operands: Sequence[Any], options: tuple[Any, ...], out: Any) -> Any:
    """The operands and options are in torch's order."""
    input, mean, variance, weight, bias = operands
    uses_input, _, eps = options
    if op is INSTANCE_NORM and isinstance(weight, Tensor) and needs_gradient(operands):
        weight = weight.clone()  # eager saves a copy too, and so allows later writes
    if uses_input and op is INSTANCE_NORM and mean is None and variance is None:
        return call(op, (input, weight, bias, None), (eps,), out)
    if not uses_input and can_be_joined(mean, variance):
        return call(op, (input, weight, bias, joined(mean, variance)), (eps,), out)
    if not arrays.has_foreign((*operands, out)):
        return _left_to_torch(op, operands, options, out)
    for statistic in (mean, variance) if uses_input else ():
        arrays.require_writable_in_place(op.name, statistic)
    return arrays.call_on_tensors(
        op.name, lambda tensors, written: _normalise(op, tensors, options, written), operands, out
    )


def _options(name: str, uses_input: bool, momentum: float, eps: float) -> tuple[Any, ...]:
    numbers = arguments.scalar("momentum", momentum), arguments.scalar("eps", eps)
    return arguments.flag(name, uses_input), *numbers


def batch_norm(
    input: Kind,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Kind:
    """``torch.nn.functional.batch_norm``."""
    operands = input, running_mean, running_var, weight, bias
    return _normalise(BATCH_NORM, operands, _options("training", training, momentum, eps), out)


def instance_norm(
    input: Kind,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    out: Array | None = None,
) -> Kind:
    """``torch.nn.functional.instance_norm``."""
    options = _options("use_input_stats", use_input_stats, momentum, eps)
    return _normalise(INSTANCE_NORM, (input, running_mean, running_var, weight, bias), options, out)


def prelu(input: Kind, weight: Array, *, out: Array | None = None) -> Kind:
    """``torch.nn.functional.prelu``."""
    if not is_any_autocast_enabled():
        return call(PRELU, (input, weight), (), out)
    if out is None:
        return call(PRELU, tuple(fusion.autocast((input, weight))))
    with torch.autocast("cpu", enabled=False):  # it leaves out= alone, as for a product
        return call(PRELU, (input, weight), (), out)
