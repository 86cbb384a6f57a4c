"""A program: many calls and the views between them, as plain data with the sizes left open.

``native/python/reshape.cpp`` works it out for given sizes, and ``program.cpp`` runs it. Each call
keeps its own plan, outcome and event.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from primcache.core.layout import Dims
from primcache.core.operator import Operator

NOTHING = -1
"""In place of an index or a dimension."""


class Operation(IntEnum):
    CONSTANT, INPUT, ADD, MULTIPLY, FLOOR_DIVIDE, MODULO, MAXIMUM, MINIMUM = range(8)


class Expression(NamedTuple):
    """A constant, the number at a position among the inputs, or arithmetic on two earlier ones."""

    operation: Operation
    first: int
    second: int = 0


class Hole(NamedTuple):
    """Stands among a step's attributes for the value of one of its `holes`."""

    position: int


class Step(NamedTuple):
    op: Operator
    attributes: tuple[Any, ...]
    holes: Sequence[int]
    """The expressions that its solution depends on."""
    kind: int
    """Steps of one kind differ only in the sizes that their expressions give."""
    dtype: Any
    """torch's, of the result."""
    order: Dims
    """Of the result's dimensions, should torch have to compute it."""
    site: str
    is_glue: bool = False
    """Whether the model asked torch for it, so that leaving it to torch is no fallback."""
    destination: int = NOTHING
    """The input, or the part of a room, that it writes to in place of a new result.

    A step that can't write to a room gets a new result after all, which must then be copied there.
    """
    padded_dim: int = NOTHING
    """The dimension of the result in which it may skip the padded positions."""


class Kind(IntEnum):
    ARRANGEMENT = 0
    """A view that picks, reorders, adds or broadcasts dimensions."""
    RESHAPING = 1
    """As ``Tensor.reshape``: its step makes a copy only where no view will do."""
    CONTIGUOUS = 2
    """Its step makes a copy only of an operand that is not contiguous."""
    CALL = 3
    ROOM = 4
    """Contiguous memory for later steps to write to. Its step only gives the dtype."""


class Value(NamedTuple):
    """A tensor. Strides are not stated: they follow from those of the inputs, as in eager."""

    kind: Kind
    operands: Sequence[int]
    """Values are numbered after the inputs."""
    sizes: Sequence[int]
    """Expressions."""
    step: Step | None = None
    dims: Sequence[int] = ()
    """For each dimension of an arrangement, the operand's that it walks along, if any."""
    steps: Sequence[int] = ()
    starts: Sequence[int] = ()
    """For each dimension of the operand, the expression of its first index."""


class Program(NamedTuple):
    input_count: int
    """An input is a tensor, a packed weight, a number or None."""
    read: Sequence[int]
    """The inputs that anything here refers to."""
    written: Sequence[int]
    kept: int
    """The input that flags the positions that are no padding, batch by length."""
    expressions: Sequence[Expression]
    values: Sequence[Value]
    outputs: Sequence[int]
    """Each is all of some step's result or of a room, and becomes a new tensor."""
