"""What a linear layer and a convolution share: the weight, with all that is folded into it."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from primcache.core.operator import Operator
from primcache.models.graph import nodes
from primcache.models.layers import weight_norm
from primcache.models.layers.layer import Derived, reads_afresh
from primcache.models.weights import registry
from primcache.models.weights.registry import Derivation, Source
from primcache.ops import fusion
from primcache.pytorch import compat
from primcache.pytorch.packing import Precision


class Folds(NamedTuple):
    """The keyword arguments of a product. They apply in this order."""

    weight_norm: tuple[Any, int] | None = None
    """A gain and a dimension. The weight then only gives the direction."""
    rows: tuple[int | None, int | None] | None = None
    """The start and stop of the outputs to compute, if not all."""
    norm: tuple[Any, ...] | None = None
    """An inference batch norm's mean, variance, weight, bias and eps."""
    scale: Any = None
    """A number, or a tensor with one element or one for each output."""


def product(
    op: Operator,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    attributes: tuple[Any, ...] = (),
    transposed: bool = False,
    residual: Tensor | None = None,
    activation: str | None = None,
    precision: Precision | None = None,
    **options: Any,
) -> Tensor:
    """``activation(op(input, weight, bias) + residual)``, with the `Folds` in `options`."""
    source = source_of(weight, bias, transposed, precision=precision, **options)
    entry = None
    if not reads_afresh(*source.parameters, *source.statistics, input, bias, residual):
        entry = registry.current(*source)
    if entry is None and options:
        folds = Folds(**options)
        weight, bias = _chosen(weight, bias, folds)
        result = product(op, input, weight, bias, attributes, transposed, precision=precision)
        if folds.norm:
            mean, variance, norm_weight, norm_bias, eps = folds.norm
            result = F.batch_norm(result, mean, variance, norm_weight, norm_bias, False, 0.0, eps)
        if folds.scale is not None:
            result = result * _by_output(folds.scale, weight.dim() - 1)
        return fusion.finish(result, residual, activation)
    matrix = entry.weight if entry else weight.T if transposed else weight
    bias = entry.bias if entry and options else bias
    return fusion.call_fused(op, (input, matrix, bias), attributes, activation, residual)


def source_of(weight: Any, bias: Any, transposed: bool = False, **options: Any) -> Source:
    precision = options.get("precision")
    if not has_folds(options):
        storage = registry.TRANSPOSED if transposed else registry.AS_STORED
        return Source(storage, (weight,), precision=precision)
    folds = Folds(*map(options.get, Folds._fields))
    gain, dim = folds.weight_norm or (None, None)
    *statistics, norm_weight, norm_bias, eps = folds.norm or (None, None, None)
    is_number = isinstance(folds.scale, float)
    scale, factor = (None, folds.scale) if is_number else (folds.scale, None)
    parameters = weight, bias, gain, scale, norm_weight, norm_bias
    derivation = _derivation(transposed, dim, folds.rows, factor)
    return Source(derivation, parameters, statistics, (eps,), precision)


def has_folds(options: dict[str, Any]) -> bool:
    return not options.keys().isdisjoint(Folds._fields)


def operands_of(
    derived: Derived, input: Any, bias: Any, options: dict[str, Any]
) -> tuple[Any, ...]:
    """Those of a product's operator."""
    return input, derived[0], derived[1] if has_folds(options) else bias, options.get("residual")


def stored_weight(module: Any) -> tuple[Tensor, dict[str, Any]]:
    """The parameter that a module's weight is packed from, and the `Folds` that it needs."""
    if found := weight_norm.parts_of(module):
        return found[0], {"weight_norm": found[1:]}
    return module.weight, {}


def unspelled(node: Node, weight: Any, bias: Any) -> tuple[Any, Any, dict[str, Any]]:
    """The parameters behind the nodes of a product's weight and bias, and their `Folds`."""
    if any(map(nodes.is_frozen, weight.all_input_nodes)) or not _is_per_output(weight, bias):
        return weight, bias, {}
    if weight.target in (compat.weight_norm, weight_norm.normed) and nodes.can_move_to(
        weight, node
    ):
        bound = nodes.bind(weight, "v", "g", dim=0)
        if bound and type(bound["dim"]) is int and are_foldable(bound["v"], bound["g"], bias):
            # The older hook also stores the weight in its module, so the node may stay.
            weight.target, weight.meta["is_primcache"] = weight_norm.normed, True
            weight.args, weight.kwargs = (bound["v"], bound["g"], bound["dim"]), {}
            return bound["v"], bias, {"weight_norm": (bound["g"], bound["dim"])}
    if nodes.calls(weight, "getitem") and type(rows := weight.args[1]) is slice:
        is_cut_alike = bias is None or (nodes.calls(bias, "getitem") and bias.args[1] == rows)
        is_fixed = rows.step is None and {type(rows.start), type(rows.stop)} <= {int, type(None)}
        if is_cut_alike and is_fixed and are_foldable(weight.args[0], bias and bias.args[0]):
            return weight.args[0], bias and bias.args[0], {"rows": (rows.start, rows.stop)}
    return weight, bias, {}


def _is_per_output(weight: Node, bias: Node | None) -> bool:
    return bias is None or nodes.are_equal(
        nodes.example(bias).shape, nodes.example(weight).shape[:1]
    )


def are_foldable(*given: Any) -> bool:
    """Whether each is None or a parameter. Other tensors may differ in every call."""
    return all(
        node is None or (node.op == "placeholder" and isinstance(nodes.example(node), nn.Parameter))
        for node in given
    )


def _chosen(weight: Tensor, bias: Tensor | None, folds: Folds) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias of the product itself."""
    if folds.weight_norm:
        weight = weight_norm.normed(weight, *folds.weight_norm)
    if folds.rows:
        rows = slice(*folds.rows)
        weight, bias = weight[rows], None if bias is None else bias[rows]
    return weight, bias


def _by_output(values: Any, rank: int) -> Any:
    return values.reshape(-1, *[1] * (rank - 1)) if isinstance(values, Tensor) else values


def _factor(folds: Folds) -> Tensor:
    """What each output of the product is multiplied by, in float64."""
    scale = 1.0 if folds.scale is None else folds.scale
    factor = torch.as_tensor(scale, dtype=torch.float64, device="cpu").flatten()
    if folds.norm is None:
        return factor
    _, variance, weight, _, eps = folds.norm
    factor = factor * (variance.double() + eps).rsqrt()
    return factor if weight is None else factor * weight


def _folded_weight(transposed: bool, weight: Tensor, bias: Tensor | None, folds: Folds) -> Tensor:
    weight, _ = _chosen(weight, bias, folds)
    weight = weight.T if transposed else weight
    if folds.norm is None and folds.scale is None:
        return weight
    return (weight * _by_output(_factor(folds).float(), weight.dim())).to(weight.dtype)


def _folded_bias(weight: Tensor, bias: Tensor | None, folds: Folds) -> Tensor | None:
    _, bias = _chosen(weight, bias, folds._replace(weight_norm=None))
    if folds.norm is None:
        return None if bias is None else (bias * _factor(folds)).to(weight.dtype)
    mean, _, _, shift, _ = folds.norm
    folded = (-mean.double() if bias is None else bias.double() - mean) * _factor(folds)
    folded = folded if shift is None else folded + shift * _factor(folds._replace(norm=None))
    return folded.to(weight.dtype)


def _scaling(weight: Any, bias: Tensor | None, folds: Folds) -> Tensor:
    """A convolution takes these two rows as its bias."""
    shift = _folded_bias(weight, bias, folds)
    factor = _factor(folds).to(weight.dtype).expand(weight.shape[0])
    with torch.autocast("cpu", enabled=False):  # it refuses the 16-bit dtype that is not its own
        return torch.stack((torch.zeros_like(factor) if shift is None else shift, factor))


def _stays_finite(transposed: bool, weight: Tensor, bias: Tensor | None, folds: Folds) -> bool:
    """Infinite weights of both signs would sum to NaN, where eager scales a finite sum."""
    if not _factor(folds).to(weight.dtype).isfinite().all():
        return False
    is_narrow = weight.dtype == torch.float16 and folds.norm is not None
    return not (is_narrow and _folded_weight(transposed, weight, bias, folds).isinf().any())


@cache
def _derivation(transposed: bool, dim: Any, rows: Any, factor: float | None) -> Derivation:
    """One for each set of constants, so that a weight can be packed for several at once."""

    def regrouped(weight: Any, bias: Any, gain: Any, scale: Any, *rest: Any) -> Any:
        norm_weight, norm_bias, *statistics, eps = rest
        norm = (*statistics, norm_weight, norm_bias, eps) if statistics else None
        gained = None if gain is None else (gain, dim)
        return weight, bias, Folds(gained, rows, norm, factor if scale is None else scale)

    # A frozen weight is used as it was packed: whole, and without a gain.
    is_only_scaled = dim is None and rows is None
    return Derivation(
        lambda *members: _folded_weight(transposed, *regrouped(*members)),
        lambda *members: _folded_bias(*regrouped(*members)),
        (lambda *members: _scaling(*regrouped(*members))) if is_only_scaled else None,
        lambda *members: _stays_finite(transposed, *regrouped(*members)),
    )
