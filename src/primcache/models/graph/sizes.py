"""Turns a graph's symbolic sizes into a program's expressions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from primcache.core.errors import Unsupported
from primcache.core.program import Expression, Operation
from primcache.models.graph.nodes import example

_OPERATIONS = {
    "Add": Operation.ADD,
    "Mul": Operation.MULTIPLY,
    "FloorDiv": Operation.FLOOR_DIVIDE,
    "CleanDiv": Operation.FLOOR_DIVIDE,
    "Mod": Operation.MODULO,
    "PythonMod": Operation.MODULO,
    "Max": Operation.MAXIMUM,
    "Min": Operation.MINIMUM,
}
"""By the names of sympy's classes, and torch's."""

SYMBOLIC = torch.SymInt, torch.SymFloat


def numbers_in(graph: Graph) -> dict[Any, Node]:
    """For each symbolic number that a node computes, the first node that does."""
    found: dict[Any, Node] = {}
    for node in graph.nodes:
        if isinstance(value := example(node), SYMBOLIC):
            found.setdefault(value.node.expr, node)
    return found


class Sizes:
    """Equal expressions get one index. Nothing is inferred from the values that were traced.

    `input_for` gives the position among the inputs of a symbolic number that a node computes, or
    None if no node before the program does.
    """

    def __init__(self, input_for: Callable[[Any], int | None]) -> None:
        self._input_for = input_for
        self._indices: dict[Expression, int] = {}

    def renumbered(self, positions: Mapping[int, int]) -> list[Expression]:
        """All the expressions, with the inputs moved to these positions."""
        return [
            it._replace(first=positions[it.first]) if it.operation == Operation.INPUT else it
            for it in self._indices
        ]

    def of(self, number: Any) -> int:
        """Takes an int, a ``SymInt`` or a ``SymFloat``."""
        if type(number) is int:
            return self._add(Operation.CONSTANT, number)
        return self._of_sympy(number.node.expr)

    def _of_sympy(self, term: Any) -> int:
        if term.is_Integer:
            return self._add(Operation.CONSTANT, int(term))
        if term.is_integer:
            if term.is_Pow and term.exp.is_Integer and term.exp > 0:
                return self._fold(Operation.MULTIPLY, [term.base] * int(term.exp))
            operation = _OPERATIONS.get(type(term).__name__)
            if operation and all(part.is_integer for part in term.args):
                return self._fold(operation, term.args)
        if (position := self._input_for(term)) is None:
            raise Unsupported("unimplemented", f"no input of the graph gives {term}")
        return self._add(Operation.INPUT, position)

    def _fold(self, operation: Operation, terms: Any) -> int:
        return functools.reduce(functools.partial(self._add, operation), map(self._of_sympy, terms))

    def _add(self, operation: Operation, first: int, second: int = 0) -> int:
        return self._indices.setdefault(Expression(operation, first, second), len(self._indices))
