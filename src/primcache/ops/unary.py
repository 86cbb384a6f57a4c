"""The table's rows for operators of one operand, and the public forms that they get."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from primcache.core.errors import require
from primcache.core.layout import elementwise_result
from primcache.core.operator import Gradient, Operand, Operator, Saved
from primcache.kernels import pointwise, routing
from primcache.ops import arguments
from primcache.pytorch.arrays import Array, Kind
from primcache.pytorch.dispatch import call
from primcache.pytorch.tensors import torch_dtype

FUNCTIONS: dict[str, Callable[..., pointwise.Function]] = {}
"""For each operator, from its parameters to its kernels' function. Fusion looks here too."""


def unary(
    name: str,
    reference: Callable[..., Tensor],
    backward: Callable[..., Tensor],
    *,
    function: Callable[..., tuple[Any, ...]] | None = None,
    reads: Literal["input", "result"] = "input",
    parameters: Mapping[str, str] | None = None,
    family: str = "activation",
    promotes_integers: bool = False,
    casts_result: bool = True,
) -> Operator:
    """A row of the operator table.

    `backward` takes the gradient, the tensor that `reads` names, and the parameters. `function`
    takes the parameters, and gives the kernels' name and numbers where those are not the same.
    """

    def function_of(*values: Any) -> pointwise.Function:
        spelled: tuple[Any, ...] = function(*values) if function else (name, *values)
        called, *numbers = spelled
        require(all(map(arguments.is_real, numbers)), "a parameter is no finite number")
        return pointwise.Function(called, tuple(map(arguments.canonical, numbers)))

    def problem(threads: int, operand: Operand, *values: Any) -> pointwise.Pointwise:
        source = arguments.tensor(operand)
        dtype = source.dtype
        if promotes_integers and arguments.is_exact(dtype):
            dtype = arguments.default_dtype()
        arguments.require_floating(dtype)
        chosen, largest = function_of(*values), torch.finfo(torch_dtype(dtype)).max
        require(all(abs(each) <= largest for each in chosen.parameters), "a parameter overflows")
        result = elementwise_result(source.shape, dtype, [source])
        return pointwise.Pointwise(chosen, (source,), result, threads)

    def formula(gradient: Tensor, saved: Saved) -> tuple[Tensor]:
        read = saved.result if reads == "result" else saved.operands[0]
        return (backward(gradient, read, *saved.attributes),)

    FUNCTIONS[name] = function_of
    return Operator(
        name=name,
        family=family,
        operands=("input",),
        attributes=parameters or {},
        reference=reference,
        problem=problem,
        candidates=routing.of("unary"),
        gradient=Gradient(formula, ((0,),) if reads == "input" else (), reads == "result"),
        casts_result=casts_result,
    )


def call_activation(
    op: Operator, input: Kind, parameters: tuple[Any, ...], inplace: bool, out: Array | None
) -> Kind:
    """The call of an activation that has both ``inplace=`` and ``out=``."""
    if not inplace:
        return call(op, (input,), parameters, out)
    if out is not None and out is not input:
        raise ValueError(f"{op.name}: expected either inplace=True or out=, got both")
    return call(op, (input,), parameters, input, True)


class Function(Protocol):
    def __call__(self, input: Kind, *, out: Array | None = None) -> Kind: ...


class FunctionWithInplace(Protocol):
    def __call__(self, input: Kind, inplace: bool = False, *, out: Array | None = None) -> Kind: ...


class InplaceFunction(Protocol):
    def __call__(self, input: Kind) -> Kind: ...


def function(op: Operator) -> Function:
    def public(input: Kind, *, out: Array | None = None) -> Kind:
        return call(op, (input,), (), out)

    return arguments.published(public, op.name, f"``torch.{op.name}``.")


def function_with_inplace(op: Operator) -> FunctionWithInplace:
    def public(input: Kind, inplace: bool = False, *, out: Array | None = None) -> Kind:
        if inplace:
            return call_activation(op, input, (), inplace, out)
        return call(op, (input,), (), out)

    doc = f"``torch.nn.functional.{op.name}``."
    return arguments.published(public, op.name, doc)


def inplace_function(op: Operator) -> InplaceFunction:
    def public(input: Kind) -> Kind:
        return call(op, (input,), (), input, True)

    return arguments.published(public, f"{op.name}_", f"`{op.name}`, written over its input.")
