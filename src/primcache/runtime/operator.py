"""What an operator tells the runtime: how its arguments become a problem, and what torch does."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from primcache.runtime.layout import Dims, Meta
from primcache.runtime.program import Problem, Program


class Number(NamedTuple):
    """A Python number as an operand. Its value is data, and never part of a key."""

    kind: type


class Packed(NamedTuple):
    """A packed weight as an operand."""

    values: Meta
    finite: bool
    of_model: bool = False
    """Whether it is a model's, whose layers are not held to the operators' own bounds."""


Operand = Meta | Number | Packed | None


class Work(Protocol):
    """A canonical problem. Its ``repr`` is the cache key, so it holds all that `program` reads."""

    def program(self) -> Program: ...


class Stage(NamedTuple):
    """A copy that torch makes of an operand, to hand oneDNN a layout or dtype that it can take."""

    copy: Meta
    factor: float = 1.0
    view: Meta | None = None
    """The part of the operand to copy, if not all of it."""


class Lowering(NamedTuple):
    """How oneDNN computes a call."""

    result: Meta
    work: Work | None
    """None where only the result's form is known; `refusal` then says why."""
    stages: tuple[Stage | None, ...] = ()
    computed: Meta | None = None
    """The layout that oneDNN writes, where torch must then copy it into the result."""
    packing: Problem | None = None
    """The problem whose weight layout a packed operand must have; else its values are read."""
    overwrites: int | None = None
    """The operand whose memory the kernel may take as its destination."""
    family: Hashable = None
    """What, besides dtypes, attributes and dimension orders, sets this family of shapes apart."""
    slower: bool = False
    slower_in_place: bool = False
    refusal: tuple[str, str] | None = None


class Saved(NamedTuple):
    """What a backward formula gets from the forward pass."""

    operands: Sequence[Any]
    """None in place of each tensor that no wanted gradient reads."""
    shapes: Sequence[Dims | None]
    attributes: tuple[Any, ...]
    result: Any
    wanted: Sequence[bool]
    traced: bool
    """Whether the call came through ``torch.ops``, as its backward products then must."""


class Gradient(NamedTuple):
    """A differentiable backward formula. Autograd undoes broadcasting and casts afterwards."""

    formula: Callable[[Tensor, Saved], Sequence[Tensor | None]]
    reads: tuple[tuple[int, ...], ...] = ()
    """For the gradient of each operand, the operands that it reads."""
    reads_result: bool = False


def _no_formula(*_: object) -> Sequence[Tensor | None]:
    raise RuntimeError("expected no gradient to reach an operator that serves only inference")


NO_GRADIENT = Gradient(_no_formula)
"""For an operator whose callers turn to torch when they need gradients."""


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """One row of the operator table. Its callables take the operands, then the attributes."""

    name: str
    family: str
    operands: tuple[str, ...]
    """Names; one that ends in ``?`` may be None."""
    attributes: Mapping[str, str]
    """Names and their types, as ``torch.library`` spells them."""
    reference: Callable[..., Tensor]
    lower: Callable[..., Lowering]
    """Takes the thread count first. Raises `Unsupported` for whatever it isn't sure is valid."""
    gradient: Gradient
    into: Callable[..., object] | None = None
    """`reference` with ``out=``, for a destination that is an operand or overlaps none."""
    casts_result: bool = True
    """Whether ``out=`` may have another dtype than the result."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
