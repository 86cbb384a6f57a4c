"""How an operator of one operand runs as oneDNN's eltwise, and the public forms that it gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from primcache.ops import arguments
from primcache.runtime import library
from primcache.runtime.errors import Unsupported
from primcache.runtime.layout import Meta, elementwise_result
from primcache.runtime.operator import Gradient, Lowering, Operand, Operator, Saved
from primcache.runtime.program import RESULT, Algorithm, Guard, Problem, Program
from primcache.runtime.shortcut import call

SERIAL_BELOW = 8192


class Eltwise(NamedTuple):
    """The kernel for an operator with given parameters."""

    algorithm: Algorithm
    guard: Guard | None = None
    """None where the kernel agrees with torch on every input."""
    slower: Literal["never", "in place", "with avx512", "without avx512", "always"] = "never"
    """Where torch's kernel wins."""
    guard_unless_contiguous: Guard | None = None
    """Takes the place of `guard` on a single element, and on any layout but the contiguous one."""


class _Pointwise(NamedTuple):
    algorithm: Algorithm
    guard: Guard | None
    data: Meta
    threads: int

    def program(self) -> Program:
        program = Program()
        source = program.slot(0, self.data)
        problem = Problem("eltwise", self.threads, self.data, self.data, algorithm=self.algorithm)
        program.run(problem, source, program.slot(RESULT.slot, self.data))
        program.guard(source, self.data, self.guard)
        return program


KERNELS: dict[str, Callable[..., Eltwise]] = {}
"""For each operator, from its parameters to its kernel. Fused activations look here too."""


def unary(
    name: str,
    kernel: Eltwise | Callable[..., Eltwise],
    reference: Callable[..., Tensor],
    backward: Callable[..., Tensor],
    *,
    reads: Literal["input", "result"] = "input",
    into: Callable[..., object] | None = None,
    parameters: Mapping[str, str] | None = None,
    family: str = "activation",
    promotes_integers: bool = False,
    casts_result: bool = True,
) -> Operator:
    """A row of the operator table.

    `backward` takes the gradient, the tensor that `reads` names, and the parameters. `into` is
    needed where `reference` takes no ``out=``.
    """
    choose = KERNELS[name] = kernel if callable(kernel) else lambda: kernel

    def lower(threads: int, operand: Operand, *values: Any) -> Lowering:
        source = arguments.tensor(operand)
        dtype = source.dtype
        if promotes_integers and arguments.is_exact(dtype):
            dtype = torch.get_default_dtype()
        arguments.require_floating(dtype)
        result = elementwise_result(source.shape, dtype, [source])
        try:
            algorithm, guard, slower, other_guard = choose(*values)
            fits = all(abs(value) <= torch.finfo(dtype).max for value in algorithm[1:])
            arguments.require(fits, "a parameter overflows the dtype")
        except Unsupported as refusal:
            return Lowering(result, None, refusal=(refusal.reason, refusal.detail))
        if source.numel == 1 or not source.is_dense_in(range(len(source.shape))):
            guard = other_guard or guard
        stage = arguments.stage_unless_matching(source, result)
        threads = arguments.threads_for(source.numel, threads, SERIAL_BELOW)
        here = "with avx512" if library.has_avx512() else "without avx512"
        return Lowering(
            result,
            _Pointwise(algorithm, guard, Meta((source.numel,), (1,), dtype), threads),
            (stage,),
            overwrites=None if stage else 0,
            slower=slower in ("always", here) or (stage is not None and dtype == source.dtype),
            slower_in_place=slower == "in place",
        )

    def formula(gradient: Tensor, saved: Saved) -> tuple[Tensor]:
        read = saved.result if reads == "result" else saved.operands[0]
        return (backward(gradient, read, *saved.attributes),)

    return Operator(
        name=name,
        family=family,
        operands=("input",),
        attributes=parameters or {},
        reference=reference,
        lower=lower,
        gradient=Gradient(formula, ((0,),) if reads == "input" else (), reads == "result"),
        into=into or reference,
        casts_result=casts_result,
    )


def call_activation(
    op: Operator, input: Tensor, parameters: tuple[Any, ...], inplace: bool, out: Tensor | None
) -> Tensor:
    """The call of an activation that has both ``inplace=`` and ``out=``."""
    if not inplace:
        return call(op, (input,), parameters, out)
    if out is not None and out is not input:
        raise ValueError(f"{op.name}: expected either inplace=True or out=, got both")
    return call(op, (input,), parameters, input, True)


class Function(Protocol):
    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor: ...


class FunctionWithInplace(Protocol):
    def __call__(
        self, input: Tensor, inplace: bool = False, *, out: Tensor | None = None
    ) -> Tensor: ...


class InplaceFunction(Protocol):
    def __call__(self, input: Tensor) -> Tensor: ...


def function(op: Operator) -> Function:
    def public(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        return call(op, (input,), (), out)

    return arguments.published(public, op.name, f"``torch.{op.name}`` through oneDNN.")


def function_with_inplace(op: Operator) -> FunctionWithInplace:
    def public(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
        if inplace:
            return call_activation(op, input, (), inplace, out)
        return call(op, (input,), (), out)

    doc = f"``torch.nn.functional.{op.name}`` through oneDNN."
    return arguments.published(public, op.name, doc)


def inplace_function(op: Operator) -> InplaceFunction:
    def public(input: Tensor) -> Tensor:
        return call(op, (input,), (), input, True)

    return arguments.published(public, f"{op.name}_", f"`{op.name}`, written over its input.")
