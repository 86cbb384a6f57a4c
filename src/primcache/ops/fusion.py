"""What `linear` and the convolutions share: fused activation and residual, and autocast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from primcache.core.dtypes import DType
from primcache.core.errors import Unsupported, require
from primcache.core.layout import Meta, broadcast_shape
from primcache.core.operator import Operand, Operator, Saved, Stage, stage_unless_matching
from primcache.kernels import eltwise
from primcache.kernels.epilogue import Epilogue
from primcache.kernels.pointwise import Function
from primcache.ops import activations, arguments
from primcache.ops.unary import FUNCTIONS
from primcache.pytorch import arrays, destination
from primcache.pytorch.compat import is_any_autocast_enabled
from primcache.pytorch.dispatch import call
from primcache.pytorch.fallback import needs_gradient, refuse_out_with_gradient
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.tracing import autocast_for

_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "leaky_relu": (0.01,),
    "elu": (1.0,),
    "gelu": ("none",),
    "softplus": (1.0, 20.0),
    "hardtanh": (-1.0, 1.0),
}
ACTIVATIONS: dict[str, tuple[Operator, tuple[Any, ...]]] = {
    **{op.name: (op, _DEFAULTS.get(op.name, ())) for op in activations.OPERATORS},
    "gelu_tanh": (activations.GELU, ("tanh",)),
}
"""For each plain value of ``activation=``, the operator and its parameters."""

_WITH_NUMBERS = {"leaky_relu": "leaky_relu(SLOPE)", "hardtanh": "hardtanh(LOW, HIGH)"}


def spelled(name: str, *numbers: object) -> str | None:
    """The value of ``activation=`` for a slope or two bounds; None if these can't be fused.

    A bound may be infinite.
    """
    floats = [float(each) for each in numbers if isinstance(each, int | float)]
    if len(floats) != len(numbers) or not _takes(name, floats):
        return None
    return f"{name}({', '.join(map(repr, floats))})"


def _takes(name: str, numbers: Sequence[float]) -> bool:
    if name not in _WITH_NUMBERS or len(numbers) != len(_DEFAULTS[name]):
        return False
    if name == "leaky_relu":
        return arguments.is_real(numbers[0])
    low, high = numbers
    return low <= high and all(arguments.is_real(it) or abs(it) == math.inf for it in numbers)


def parsed(activation: object) -> tuple[Operator, tuple[Any, ...]]:
    """The operator and the parameters that a value of ``activation=`` stands for."""
    if isinstance(activation, str):
        if activation in ACTIVATIONS:
            return ACTIVATIONS[activation]
        name, _, rest = activation.partition("(")
        try:
            numbers = tuple(float(each) for each in rest[:-1].split(","))
        except ValueError:
            numbers = ()
        if rest.endswith(")") and _takes(name, numbers):
            return ACTIVATIONS[name][0], numbers
    forms = ", ".join((*ACTIVATIONS, *_WITH_NUMBERS.values()))
    raise ValueError(f"activation must be one of {forms}, got {activation!r}")


def function_of(activation: str | None) -> Function:
    if activation is None:
        return Function("")
    op, parameters = parsed(activation)
    if op is activations.HARDTANH:  # whose own kernels take no infinite bound
        return Function("clip", tuple(map(arguments.canonical, parameters)))
    return FUNCTIONS[op.name](*parameters)


def epilogue(bias: Operand, residual: Operand, activation: str | None) -> Epilogue:
    plain = Epilogue(has_bias=bias is not None, has_residual=residual is not None)
    if activation is None:
        return plain
    return plain._replace(activation=eltwise.algorithm_of(function_of(activation)))


def require_one_dtype(*operands: Operand) -> DType:
    dtypes = {arguments.tensor(operand).dtype for operand in operands if operand is not None}
    if len(dtypes) != 1:
        raise Unsupported("dtype", "the operands' dtypes differ")
    dtype = dtypes.pop()
    arguments.require_floating(dtype)
    return dtype


def residual_stage(residual: Operand, computed: Meta) -> Stage | None:
    if residual is None:
        return None
    meta = arguments.tensor(residual)
    fits = broadcast_shape(meta.shape, computed.shape) == computed.shape
    require(fits, "the residual doesn't broadcast to the result")
    return stage_unless_matching(meta, computed)


def finish(product: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    """The residual and the activation, by torch."""
    if residual is not None:
        product = product + residual
    if activation is None:
        return product
    op, parameters = parsed(activation)
    activated: Tensor = op.reference(product, *parameters)
    return activated


def before_activation(gradient: Tensor, saved: Saved, reference: Callable[..., Tensor]) -> Tensor:
    """The gradient of a fused activation's input, which has to be computed again.

    Only a graph that was traced without gradients gets here: `call_fused` fuses no activation
    into a call that needs them.
    """
    *attributes, activation = saved.attributes
    if activation is None:
        return gradient
    op, parameters = parsed(activation)
    assert op.gradient is not None
    before = reference(*saved.operands, *attributes, None)
    after = op.reference(before, *parameters) if op.gradient.reads_result else None
    inner = Saved([before], [tuple(before.shape)], parameters, after, [True], saved.traced)
    found: Tensor = op.gradient.formula(gradient, inner)[0]
    return found


def autocast(operands: Sequence[Any]) -> Sequence[Any]:
    """The operands of a product in the dtype that CPU autocast gives them."""
    if not torch.is_autocast_enabled("cpu") or arrays.has_foreign(operands):
        return operands
    dtype = torch.get_autocast_dtype("cpu")
    return [_autocast(operand, dtype) for operand in operands]


def _autocast(operand: Any, dtype: torch.dtype) -> Any:
    if not isinstance(operand, Tensor | PackedWeight):
        return operand
    if not operand.dtype.is_floating_point or operand.dtype == torch.float64:
        return operand
    if isinstance(operand, PackedWeight):
        return operand._cast(dtype)
    return operand.to(dtype) if operand.device.type == "cpu" else operand


def call_fused(
    op: Operator,
    operands: Sequence[Any],
    attributes: tuple[Any, ...],
    activation: str | None,
    residual: Any,
    out: Any = None,
) -> Any:
    """Calls an operator whose last operand is the residual and last attribute the activation."""
    if is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        if out is not None:
            with torch.autocast("cpu", enabled=False):  # as in eager, it leaves out= alone
                return call_fused(op, operands, attributes, activation, residual, out)
        operands = autocast(operands)
    weight = operands[1]
    if type(weight) is PackedWeight and weight.precision and needs_gradient((*operands, residual)):
        # A view, which a traced graph can't take for the packed weight.
        operands = operands[0], weight._read().detach(), *operands[2:]
    fuses = True
    if activation is not None:
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            try:
                parsed(activation)
            except ValueError as error:
                raise ValueError(f"{op.name}: {error}") from None
        # Backward needs the activation's input, which a fused kernel never stores.
        fuses = not (is_grad_enabled() and needs_gradient((*operands, residual)))
    if residual is not None and fuses:
        fuses = isinstance(residual, Tensor) and residual.dtype is getattr(operands[0], "dtype", 0)
    if fuses:
        return call(op, (*operands, residual), (*attributes, activation), out)
    if arrays.has_foreign((*operands, residual, out)):

        def on_tensors(tensors: Sequence[Any], written: Tensor | None) -> Tensor:
            return call_fused(op, tensors[:-1], attributes, activation, tensors[-1], written)

        return arrays.call_on_tensors(op.name, on_tensors, (*operands, residual), out)

    if out is not None:
        refuse_out_with_gradient(op, (*operands, residual), out)
    with autocast_for(op, out):
        product = call(op, (*operands, None), (*attributes, None))
    result = finish(product, residual, activation)
    if out is None:
        return result
    destination.check(op, out, result, inplace=False)
    return destination.deliver(out, result)
