"""The inputs and values of a program that is being written."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from primcache.core.errors import require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Operator
from primcache.core.program import NOTHING, Hole, Kind, Program, Step, Value
from primcache.models.graph import nodes
from primcache.models.graph.nodes import example
from primcache.models.graph.origins import origin_of
from primcache.models.graph.sizes import SYMBOLIC, Sizes
from primcache.models.programs.padded_rows import PaddedRows
from primcache.models.programs.runner import Inputs
from primcache.models.weights.registry import Source
from primcache.ops.decoder import CAT
from primcache.pytorch.tensors import dtype_of

PARTS = "parameters", "statistics", "settings"
"""The fields of a `Source` that refer to inputs."""

_kinds = itertools.count()


class Constant(NamedTuple):
    value: object


class Bias:
    """The second input that a `Source` gives."""


class Values:
    """Inputs are numbered once all are known. Until then, they and the values share one count."""

    def __init__(self, sizes: Sizes) -> None:
        self.shapes: dict[int, tuple[Any, ...]] = {}
        self.read: set[int] = set()
        self.moved: set[int] = set()
        """The values that may lie otherwise than in eager."""
        self._sizes = sizes
        self._all: list[Any] = []
        self._kinds: dict[object, int] = {}
        self._padded = PaddedRows()
        self._kept = NOTHING

    def append(
        self, item: Node | Constant | Source | Bias | Value, shape: Sequence[Any] = ()
    ) -> int:
        self.shapes[len(self._all)] = tuple(shape)
        self._all.append(item)
        return len(self._all) - 1

    def mark_rows(self, index: int, kept: int) -> None:
        """Notes that an input flags a tensor's padding. A program follows only one such input."""
        if self._kept in (NOTHING, kept):
            self._kept = kept
            self.read.add(kept)
            self._padded.mark(index)

    def is_placed(self, index: int) -> bool:
        """Whether a value is the result of a step that has a destination."""
        step = getattr(self._all[index], "step", None)
        return step is not None and step.destination != NOTHING

    def add(self, value: Value, shape: Sequence[Any]) -> int:
        require(len(shape) <= MOST_LOOPS, "too many dimensions")
        value = value._replace(sizes=[*map(self._sizes.of, shape)])
        index = len(self._all)
        sources = *value.operands, value.step.destination if value.step else NOTHING
        self.read.update(sources)
        if not self.moved.isdisjoint(sources):
            self.moved.add(index)
        if self._kept != NOTHING and value.operands:
            sizes = [[*map(self._sizes.of, self.shapes.get(it, ()))] for it in value.operands]
            padded_dim = self._padded.follow(index, value, sizes)
            value = value._replace(step=value.step and value.step._replace(padded_dim=padded_dim))
        return self.append(value, shape)

    def step(
        self, node: Node, op: Operator, operands: Sequence[int], attributes: Any, is_glue: bool
    ) -> Step:
        holes: list[int] = []

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(plain, value))
            if not isinstance(value, SYMBOLIC) or value.node.expr.is_number:
                return nodes.hint(value)
            holes.append(self._sizes.of(value))
            return Hole(len(holes) - 1)

        attributes, dtype = plain(attributes), example(node).dtype
        shapes = [self.shapes.get(index) for index in operands]
        if op.reads_width:
            holes.append(self._sizes.of(self.shapes[operands[0]][-1]))
        # By their spelling, since symbolic sizes have no hash, and 1 equals 1.0.
        key = op, repr((attributes, shapes, dtype))
        kind = self._kinds[key] = self._kinds.get(key) or 1 + next(_kinds)
        site = origin_of(node).site
        return Step(op, attributes, holes, kind, dtype, order_of(node), site, is_glue)

    def arranged(
        self,
        base: int,
        shape: Sequence[Any],
        dims: Sequence[int],
        steps: Sequence[int],
        starts: Sequence[Any],
    ) -> int:
        starts = [*map(self._sizes.of, starts)]
        return self.add(Value(Kind.ARRANGEMENT, [base], (), None, dims, steps, starts), shape)

    def permuted(self, base: int, order: Dims) -> int:
        rank = len(order)
        if order == tuple(range(rank)):
            return base
        shape = [self.shapes[base][dim] for dim in order]
        return self.arranged(base, shape, order, [1] * rank, [0] * rank)

    def joined(
        self, node: Node, kind: Kind, parts: Sequence[int], dim: int = 0, **fields: Any
    ) -> Value:
        """A value whose step copies parts side by side. `fields` replace those of the step."""
        operands = [*parts, *[NOTHING] * (len(CAT.operands) - len(parts))]
        step = self.step(node, CAT, operands, (dim,), is_glue=True)
        return Value(kind, operands, (), step._replace(**fields))

    def copied_if_need_be(self, node: Node, kind: Kind, base: int, shape: Sequence[Any]) -> int:
        return self.add(self.joined(node, kind, [base]), shape)

    def reshaped(self, node: Node, base: int, shape: Sequence[Any]) -> int:
        return self.copied_if_need_be(node, Kind.RESHAPING, base, shape)

    def copy(self, node: Node, base: int) -> int:
        """A contiguous one, whatever the strides."""
        shape = self.shapes[base]
        return self.add(self.joined(node, Kind.CALL, [base], order=tuple(range(len(shape)))), shape)

    def in_order(self, node: Node, base: int, order: Dims) -> int:
        """The same tensor, dense with its dimensions in this order."""
        permuted = self.permuted(base, order)
        dense = self.copied_if_need_be(node, Kind.CONTIGUOUS, permuted, self.shapes[permuted])
        return self.permuted(dense, inverse(order))

    def program(self, outputs: Sequence[int]) -> tuple[Program, Inputs]:
        ranks = {Node: 0, Constant: 1, Source: 2, Bias: 2, Value: 3}
        order = sorted(range(len(self._all)), key=lambda index: ranks[type(self._all[index])])
        new = {old: index for index, old in enumerate(order)} | {NOTHING: NOTHING}

        def each(kind: type) -> list[Any]:
            return [self._all[index] for index in order if type(self._all[index]) is kind]

        def renumbered(value: Value) -> Value:
            step = value.step and value.step._replace(destination=new[value.step.destination])
            return value._replace(operands=[new[it] for it in value.operands], step=step)

        values = [*map(renumbered, each(Value))]
        inputs = {*range(len(order) - len(values))}
        program = Program(
            len(inputs),
            sorted(inputs.intersection(map(new.__getitem__, self.read))),
            sorted(inputs.intersection(it.step.destination for it in values if it.step)),
            new[self._kept],
            self._sizes.renumbered(new),
            values,
            [new[index] for index in outputs],
        )
        sources = [
            it._replace(**{part: [*map(new.get, getattr(it, part))] for part in PARTS})
            for it in each(Source)
        ]
        return program, Inputs(each(Node), [it.value for it in each(Constant)], sources)


def traced(node: Node) -> Meta:
    """Unlike `nodes.form`, this takes a frozen weight and any dtype."""
    value = example(node)
    shape, strides = (tuple(map(nodes.hint, it)) for it in (value.shape, value.stride()))
    return Meta(shape, strides, dtype_of(value.dtype))


def order_of(node: Node) -> Dims:
    return traced(node).order


def inverse(order: Dims) -> Dims:
    return tuple(map(order.index, range(len(order))))
