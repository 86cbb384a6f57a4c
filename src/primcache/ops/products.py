"""matmul, bmm, addmm and linear."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from primcache.core.dtypes import FLOAT32, SMALLEST_NORMAL
from primcache.core.errors import require
from primcache.core.layout import Dims, Meta, broadcast_shape
from primcache.core.operator import (
    Gradient,
    Operand,
    Operator,
    Packed,
    Saved,
    Stage,
    stage_unless_matching,
)
from primcache.kernels import routing
from primcache.kernels.epilogue import Epilogue
from primcache.kernels.products import Rows, Stacks, weight_form
from primcache.kernels.row_product import RowProduct, WeightForm
from primcache.ops import arguments, fusion
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.compat import is_any_autocast_enabled
from primcache.pytorch.dispatch import call
from primcache.pytorch.packing import PackedWeight

Gradients = tuple[Tensor | None, ...]


def _linear_problem(
    threads: int,
    input: Operand,
    weight: Operand,
    bias: Operand,
    residual: Operand,
    activation: str | None,
) -> Rows:
    source = arguments.tensor(input)
    matrix = weight.values if isinstance(weight, Packed) else arguments.tensor(weight)
    dtype = fusion.require_one_dtype(source, matrix, bias, residual)
    require(len(matrix.shape) == 2, "the weight is no matrix")
    columns, inner = matrix.shape
    require(source.shape[-1:] == (inner,), "the inner sizes differ")
    result = Meta.dense((*source.shape[:-1], columns), dtype)

    form: WeightForm = "packed"
    weight_stage = None
    if not isinstance(weight, Packed):
        form, weight_stage = weight_form(Meta(matrix.shape[::-1], matrix.strides[::-1], dtype))
    if weight_stage:
        weight_stage = Stage(Meta(matrix.shape, weight_stage.copy.strides[::-1], dtype))
    bias_stage = None
    if isinstance(bias, Meta):
        require(bias.shape in ((columns,), (1,)), "the bias is not one value for each column")
        bias_stage = stage_unless_matching(bias, Meta.dense((columns,), dtype))
    stages = None, weight_stage, bias_stage, fusion.residual_stage(residual, result)
    epilogue = fusion.epilogue(bias, residual, activation)
    product = RowProduct(
        math.prod(source.shape[:-1]), inner, columns, dtype, threads, form, epilogue
    )
    packed = weight if isinstance(weight, Packed) else None
    family = matrix.shape, form, packed and packed.stored
    return Rows(product, source, result, stages, family, packed, fusion.function_of(activation))


def _addmm_problem(
    threads: int, input: Operand, mat1: Operand, mat2: Operand, beta: Any, alpha: Any
) -> Rows:
    dtype = fusion.require_one_dtype(input, mat1, mat2)
    addend, source, matrix = map(arguments.tensor, (input, mat1, mat2))
    require(len(source.shape) == len(matrix.shape) == 2, "an operand is no matrix")
    (rows, inner), columns = source.shape, matrix.shape[1]
    require(inner == matrix.shape[0], "the inner sizes differ")
    require(arguments.is_real(beta) and arguments.is_real(alpha), "a factor is no finite number")
    require(abs(alpha) >= SMALLEST_NORMAL, "with alpha=0 there is no product")
    require(beta == 0 or abs(beta) >= SMALLEST_NORMAL, "beta may be 0 in float32")
    alpha, beta = float(alpha), float(beta)  # 2 and 2.0 share a plan
    result = Meta.dense((rows, columns), dtype)
    stage = fusion.residual_stage(addend, result)
    if beta == 0:  # torch then ignores the addend, NaN and all
        epilogue, stage = Epilogue(scale=alpha), None
    elif beta == 1 and alpha == 1 and addend.matches(Meta.dense((columns,), dtype)):
        epilogue, stage = Epilogue(has_bias=True), None
    else:
        epilogue = Epilogue(scale=alpha, has_residual=True)
        if beta != 1:
            require(dtype == FLOAT32, "scaling the addend first would round it twice")
            stage = Stage(result, factor=beta)
    form, matrix_stage = weight_form(matrix)
    product = RowProduct(rows, inner, columns, dtype, threads, form, epilogue, slots=(1, 2, 0, 0))
    return Rows(product, source, result, (stage, None, matrix_stage), matrix.shape)


def _matmul_problem(threads: int, input: Operand, other: Operand) -> Rows | Stacks:
    dtype = fusion.require_one_dtype(input, other)
    first, second = arguments.tensor(input), arguments.tensor(other)
    require(first.shape and second.shape, "an operand has no dimension")
    inner = first.shape[-1]
    require(inner == second.shape[-2 if len(second.shape) > 1 else 0], "the inner sizes differ")
    if len(second.shape) > 2:
        return _batched_problem(threads, first, second)
    result = Meta.dense(first.shape[:-1] + second.shape[1:], dtype)
    form, stage = weight_form(second)
    rows, columns = math.prod(first.shape[:-1]), math.prod(second.shape[1:])
    product = RowProduct(rows, inner, columns, dtype, threads, form)
    return Rows(product, first, result, (None, stage))


def _batched_problem(threads: int, first: Meta, second: Meta) -> Stacks:
    batch = broadcast_shape(first.shape[:-2], second.shape[:-2])
    require(batch is not None, "the batch sizes don't broadcast")
    assert batch is not None
    dtype, (inner, columns) = first.dtype, second.shape[-2:]
    rows = math.prod(first.shape[-2:-1])
    result = Meta.dense((*batch, *first.shape[-2:-1], columns), dtype)

    def broadcast(meta: Meta, shape: Dims) -> Meta:
        return Meta(shape, meta.strides_in(shape), dtype)

    stacks = broadcast(first, (*batch, rows, inner)), broadcast(second, (*batch, inner, columns))
    return Stacks(*stacks, result, threads)


def _bmm_problem(threads: int, input: Operand, mat2: Operand) -> Rows | Stacks:
    first, second = arguments.tensor(input), arguments.tensor(mat2)
    are_stacks = len(first.shape) == len(second.shape) == 3 and first.shape[0] == second.shape[0]
    require(are_stacks, "the operands are not equally long stacks of matrices")
    return _matmul_problem(threads, first, second)


def _product(saved: Saved, first: Tensor, second: Tensor) -> Tensor:
    if saved.traced:
        return torch.ops.primcache.matmul(first, second)
    return call(MATMUL, (first, second))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _matmul_backward(gradient: Tensor, saved: Saved) -> Gradients:
    first, second = saved.operands
    first_rank, second_rank = (len(shape or ()) for shape in saved.shapes)
    if second_rank == 1:
        gradient = gradient.unsqueeze(-1)
    if first_rank == 1:
        gradient = gradient.unsqueeze(-2)
    for_first = for_second = None
    if saved.wanted[0]:
        for_first = _product(saved, gradient, second[None] if second_rank == 1 else second.mT)
    if saved.wanted[1]:
        if second_rank > 2:
            for_second = _product(saved, first[:, None] if first_rank == 1 else first.mT, gradient)
        else:
            for_second = _product(saved, _as_rows(first).T, _as_rows(gradient))
            for_second = for_second.squeeze(-1) if second_rank == 1 else for_second
    return for_first, for_second


def _addmm_backward(gradient: Tensor, saved: Saved) -> Gradients:
    _, mat1, mat2 = saved.operands
    beta, alpha = saved.attributes
    scaled = gradient if alpha == 1 else gradient * alpha
    return (
        gradient if beta == 1 else gradient * beta,
        _product(saved, scaled, mat2.T) if saved.wanted[1] else None,
        _product(saved, mat1.T, scaled) if saved.wanted[2] else None,
    )


def _linear_reference(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, activation: Any
) -> Tensor:
    return fusion.finish(F.linear(input, weight, bias), residual, activation)


def _linear_backward(gradient: Tensor, saved: Saved) -> Gradients:
    input, weight = saved.operands[:2]
    gradient = fusion.before_activation(gradient, saved, _linear_reference)
    return (
        _product(saved, gradient, weight) if saved.wanted[0] else None,
        _product(saved, _as_rows(gradient).T, _as_rows(input)) if saved.wanted[1] else None,
        gradient,
        gradient,
    )


_EACH_READS_THE_OTHER = Gradient(_matmul_backward, reads=((1,), (0,)))
MATMUL = Operator(
    name="matmul",
    family="dense",
    operands=("input", "other"),
    attributes={},
    reference=torch.matmul,
    problem=_matmul_problem,
    candidates=routing.of("products"),
    gradient=_EACH_READS_THE_OTHER,
    casts_result=False,
)
BMM = Operator(
    name="bmm",
    family="dense",
    operands=("input", "mat2"),
    attributes={},
    reference=torch.bmm,
    problem=_bmm_problem,
    candidates=routing.of("products"),
    gradient=_EACH_READS_THE_OTHER,
    casts_result=False,
)
ADDMM = Operator(
    name="addmm",
    family="dense",
    operands=("input", "mat1", "mat2"),
    attributes={"beta": "Scalar", "alpha": "Scalar"},
    reference=lambda input, mat1, mat2, beta, alpha: torch.addmm(
        input, mat1, mat2, beta=beta, alpha=alpha
    ),
    problem=_addmm_problem,
    candidates=routing.of("products"),
    gradient=Gradient(_addmm_backward, reads=((), (2,), (1,))),
    casts_result=False,
)
LINEAR = Operator(
    name="linear",
    family="dense",
    operands=("input", "weight", "bias?", "residual?"),
    attributes={"activation": "str?"},
    reference=_linear_reference,
    problem=_linear_problem,
    candidates=routing.of("products"),
    gradient=Gradient(_linear_backward, reads=((1,), (0,))),
    casts_result=False,
)
OPERATORS = (MATMUL, BMM, ADDMM, LINEAR)


def _call_product(
    op: Operator, operands: tuple[Array, ...], attributes: tuple[Any, ...], out: Array | None
) -> Any:
    if not is_any_autocast_enabled():
        return call(op, operands, attributes, out)
    if out is None:
        return call(op, tuple(fusion.autocast(operands)), attributes)
    with torch.autocast("cpu", enabled=False):  # as in eager, it leaves out= alone
        return call(op, operands, attributes, out)


def matmul(input: Kind, other: Array, *, out: Array | None = None) -> Kind:
    """``torch.matmul``, with all its rank and broadcast rules."""
    return _call_product(MATMUL, (input, other), (), out)


def bmm(input: Kind, mat2: Array, *, out: Array | None = None) -> Kind:
    """``torch.bmm``."""
    return _call_product(BMM, (input, mat2), (), out)


def addmm(
    input: Kind,
    mat1: Array,
    mat2: Array,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Array | None = None,
) -> Kind:
    """``torch.addmm``: ``beta * input + alpha * (mat1 @ mat2)``."""
    factors = arguments.scalar("beta", beta), arguments.scalar("alpha", alpha)
    return _call_product(ADDMM, (input, mat1, mat2), factors, out)


def linear(
    input: Kind,
    weight: Array | PackedWeight,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    residual: Array | None = None,
    out: Array | None = None,
) -> Kind:
    """``activation(input @ weight.T + bias + residual)`` in one kernel.

    `activation` names an activation with its default parameters, or is ``"gelu_tanh"``.
    """
    return fusion.call_fused(LINEAR, (input, weight, bias), (), activation, residual, out)
