"""Writes the program for some of a graph's nodes.

Only a program's outputs must lie as they would in eager. Inside it, convolutions keep their
channels last.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from primcache.core.errors import Unsupported, require
from primcache.core.front import MOST_LOOPS
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Call, Operator
from primcache.core.program import NOTHING, Hole, Kind, Program, Step, Value
from primcache.models.explaining.origins import origin_of
from primcache.models.graph import glue, nodes, views
from primcache.models.graph.nodes import example
from primcache.models.graph.padded_rows import PaddedRows
from primcache.models.graph.sizes import SYMBOLIC, Sizes
from primcache.models.layers import LAYERS
from primcache.models.runner import Inputs
from primcache.models.weights.registry import Source
from primcache.ops.decoder import CAT
from primcache.pytorch.tensors import dtype_of

_kinds = itertools.count()


class StandIn(NamedTuple):
    """What a layer's ``call`` gets in place of a tensor."""

    value: int
    shape: tuple[Any, ...] = ()

    def dim(self) -> int:
        return len(self.shape)


class Builder:
    """Raises `Unsupported` for a node that a program can't have."""

    def __init__(self, inside: set[Node], numbers: Mapping[Any, Node]) -> None:
        self._inside, self._numbers = inside, numbers
        self._sizes = Sizes(self._number_input)
        self._padded = PaddedRows()
        self._kinds: dict[object, int] = {}
        # Inputs are numbered once all are known. Until then, they and the values share one count.
        self._all: list[Any] = []
        self._indices: dict[object, int] = {}
        self._shapes: dict[int, tuple[Any, ...]] = {}
        self._read: set[int] = set()
        self._moved: set[int] = set()
        """The values that may lie otherwise than in eager."""
        self._kept = NOTHING

    def add(self, node: Node) -> None:
        """Takes the steps in their order. Views are added as they are read."""
        positional, named = self._arguments(node)
        if make := glue.call_of(node):
            call = make(*positional, **named)
        else:
            layer = LAYERS[node.target]
            assert layer.call is not None
            source = layer.source and layer.source(*node.args, **node.kwargs)
            call = layer.call(source and self._derived(source), *positional, **named)
        if call[0] is CAT:
            index = self._concatenate(node, call[1], call[2][0])
        elif call[0].takes_order:
            index = self._call_on_images(node, call)
        else:
            index = self._call(node, call, example(node).shape, bool(make))
        self._note(node, index)

    def finish(self, outputs: Sequence[Node]) -> tuple[Program, Inputs]:
        results = [self._indices[node] for node in outputs]
        results = [
            self._in_order(node, index, _order(node)) if index in self._moved else index
            for node, index in zip(outputs, results, strict=True)
        ]
        ranks = {Node: 0, _Constant: 1, Source: 2, _Bias: 2, Value: 3}
        order = sorted(range(len(self._all)), key=lambda index: ranks[type(self._all[index])])
        new = {old: index for index, old in enumerate(order)} | {NOTHING: NOTHING}

        def each(kind: type) -> list[Any]:
            return [self._all[index] for index in order if type(self._all[index]) is kind]

        def renumbered(value: Value) -> Value:
            step = value.step and value.step._replace(destination=new[value.step.destination])
            return value._replace(operands=[new[it] for it in value.operands], step=step)

        values = [*map(renumbered, each(Value))]
        count = len(order) - len(values)
        program = Program(
            count,
            sorted(new[index] for index in self._read if 0 <= new[index] < count),
            sorted({it.step.destination for it in values if it.step} - {NOTHING}),
            new[self._kept],
            self._sizes.renumbered(new),
            values,
            [new[index] for index in results],
        )
        sources = [
            it._replace(**{part: [*map(new.get, getattr(it, part))] for part in _PARTS})
            for it in each(Source)
        ]
        return program, Inputs(each(Node), [it.value for it in each(_Constant)], sources)

    def _append(self, item: object, shape: Sequence[Any] = ()) -> int:
        self._shapes[len(self._all)] = tuple(shape)
        self._all.append(item)
        return len(self._all) - 1

    def _note(self, node: Node, index: int) -> None:
        self._indices[node] = index
        if (kept := node.meta.get("kept")) is not None and kept not in self._inside:
            if self._kept == NOTHING:
                self._kept = self._index_of(kept)
                self._read.add(self._kept)
            if self._all[self._kept] is kept:
                self._padded.mark(index)

    def _index_of(self, argument: Any) -> int:
        if not isinstance(argument, Node):
            return self._append(_Constant(argument))
        if argument not in self._indices:
            shape = example(argument).shape if nodes.is_tensor(argument) else ()
            is_view = argument in self._inside
            self._note(argument, self._view(argument) if is_view else self._append(argument, shape))
        return self._indices[argument]

    def _number_input(self, term: Any) -> int | None:
        if (node := self._numbers.get(term)) is None:
            return None
        self._read.add(index := self._index_of(node))
        return index

    def _arguments(self, node: Node) -> Any:
        def stand_in(argument: Node) -> Any:
            if nodes.is_tensor(argument):
                return StandIn(self._index_of(argument), tuple(example(argument).shape))
            require(example(argument) is not None, "an argument's value is unknown")
            return example(argument)

        return map_arg((node.args, node.kwargs), stand_in)

    def _derived(self, source: Source) -> tuple[Any, Any]:
        parts: Any = {part: [*map(self._index_of, getattr(source, part))] for part in _PARTS}
        weight, bias = self._append(source._replace(**parts)), self._append(_Bias())
        stored = _traced(source.parameters[0])
        return _Weight(weight, stored), StandIn(bias) if source.derivation.bias else None

    def _operand(self, operand: Any) -> int:
        if operand is None:
            return NOTHING
        if isinstance(operand, StandIn | _Weight):
            return operand.value
        if not isinstance(operand, SYMBOLIC):
            return self._index_of(operand)
        if operand.node.expr.is_number:
            return self._index_of(nodes.hint(operand))
        index = self._number_input(operand.node.expr)
        require(index is not None, "no input of the graph gives an operand")
        return index or 0

    def _value(self, value: Value, shape: Sequence[Any]) -> int:
        require(len(shape) <= MOST_LOOPS, "too many dimensions")
        value = value._replace(sizes=[*map(self._sizes.of, shape)])
        index = len(self._all)
        self._read.update(value.operands)
        if not self._moved.isdisjoint(value.operands):
            self._moved.add(index)
        if self._kept != NOTHING:
            sizes = [[*map(self._sizes.of, self._shapes.get(it, ()))] for it in value.operands]
            padded_dim = self._padded.follow(index, value, sizes)
            value = value._replace(step=value.step and value.step._replace(padded_dim=padded_dim))
        return self._append(value, shape)

    def _step(self, node: Node, call: Call, operands: Sequence[int], is_glue: bool) -> Step:
        holes: list[int] = []

        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(plain, value))
            if not isinstance(value, SYMBOLIC) or value.node.expr.is_number:
                return nodes.hint(value)
            holes.append(self._sizes.of(value))
            return Hole(len(holes) - 1)

        op, attributes, dtype = call[0], plain(call[2]), example(node).dtype
        shapes = [self._shapes.get(index) for index in operands]
        if op.reads_width:
            holes.append(self._sizes.of(self._shapes[operands[0]][-1]))
        # By their spelling, since symbolic sizes have no hash, and 1 equals 1.0.
        key = op, repr((attributes, shapes, dtype))
        kind = self._kinds[key] = self._kinds.get(key) or 1 + next(_kinds)
        site = origin_of(node).site
        return Step(op, attributes, holes, kind, dtype, _order(node), site, is_glue)

    def _call(self, node: Node, call: Call, shape: Sequence[Any], is_glue: bool) -> int:
        operands = [*map(self._operand, call[1])]
        step = self._step(node, call, operands, is_glue)
        if glue.writes(node):
            step = step._replace(destination=self._index_of(node.args[0]))
            self._read.add(step.destination)
        return self._value(Value(Kind.CALL, operands, (), step), shape)

    def _call_on_images(self, node: Node, call: Call) -> int:
        op, operands, attributes = call
        order = _order(node)
        last = channels_last_order(len(order))
        if isinstance(operands[1], _Weight):
            prefers_last = len(order) == len(operands[1].shape)  # otherwise it has no batch
        else:  # a norm only keeps the layout
            prefers_last = len(order) > 2 and operands[0].value in self._moved
            if prefers_last:
                source = StandIn(self._in_order(node, operands[0].value, last), operands[0].shape)
                operands, order = (source, *operands[1:]), last
        if prefers_last:
            if not self._inside.isdisjoint(node.users):
                order = last
            if len(operands) > 3 and operands[3] and operands[3].dim() == len(last):
                operands = *operands[:3], StandIn(self._in_order(node, operands[3].value, last))
            if order != _order(node) or operands[0].value in self._moved:
                op = _with_result_in(order, op)
        index = self._call(node, (op, operands, attributes), example(node).shape, is_glue=False)
        if order != _order(node):
            self._moved.add(index)
        return index

    def _concatenate(self, node: Node, parts: Sequence[Any], dim: int) -> int:
        """Parts that have their channels last are joined that way."""
        rank = example(node).dim()
        indices, order = [part.value for part in parts], tuple(range(rank))
        if rank > 2 and dim % rank == 1 and not self._moved.isdisjoint(indices):
            order = channels_last_order(rank)
        dim, indices = order.index(dim % rank), [self._permuted(it, order) for it in indices]
        room = len(CAT.operands)
        while True:
            joined, indices = indices[:room], indices[room:]
            shape = list(self._shapes[joined[0]])
            shape[dim] = sum(self._shapes[index][dim] for index in joined)
            operands = [*map(StandIn, joined), *[None] * (room - len(joined))]
            index = self._call(node, (CAT, operands, (dim,)), shape, is_glue=True)
            if not indices:
                break
            indices.insert(0, index)
        if order != _order(node):
            self._moved.add(index)
        return self._permuted(index, _inverse(order))

    def _view(self, node: Node) -> int:
        view = views.view_of(node)
        if view is None:
            raise Unsupported("unimplemented", "a weight is derived from a size")
        base, shape = self._index_of(view.base), example(node).shape
        if view.kind != Kind.ARRANGEMENT:
            return self._copied_if_need_be(node, view.kind, base, shape)
        starts = [*map(self._sizes.of, view.starts)]
        return self._value(Value(view.kind, [base], (), None, view.dims, view.steps, starts), shape)

    def _copied_if_need_be(self, node: Node, kind: Kind, base: int, shape: Sequence[Any]) -> int:
        operands = [base, *[NOTHING] * (len(CAT.operands) - 1)]
        step = self._step(node, (CAT, (), (0,)), operands, is_glue=True)
        return self._value(Value(kind, operands, (), step), shape)

    def _permuted(self, base: int, order: Dims) -> int:
        rank = len(order)
        if order == tuple(range(rank)):
            return base
        value = Value(
            Kind.ARRANGEMENT, [base], (), None, order, [1] * rank, [self._sizes.of(0)] * rank
        )
        return self._value(value, [self._shapes[base][dim] for dim in order])

    def _in_order(self, node: Node, base: int, order: Dims) -> int:
        """The same tensor, dense with its dimensions in this order."""
        permuted = self._permuted(base, order)
        dense = self._copied_if_need_be(node, Kind.CONTIGUOUS, permuted, self._shapes[permuted])
        return self._permuted(dense, _inverse(order))


_PARTS = "parameters", "statistics", "settings"


class _Constant(NamedTuple):
    value: object


class _Bias:
    pass


class _Weight(NamedTuple):
    """Stands for a packed weight. Of `values`, only the rank is sure."""

    value: int
    values: Meta

    @property
    def shape(self) -> Dims:
        return self.values.shape


def _traced(node: Node) -> Meta:
    """Unlike `nodes.form`, this takes a frozen weight and any dtype."""
    value = example(node)
    shape, strides = (tuple(map(nodes.hint, it)) for it in (value.shape, value.stride()))
    return Meta(shape, strides, dtype_of(value.dtype))


def _order(node: Node) -> Dims:
    return _traced(node).order


def _inverse(order: Dims) -> Dims:
    return tuple(map(order.index, range(len(order))))


@functools.cache
def _with_result_in(order: Dims, op: Operator) -> Operator:
    return dataclasses.replace(op, problem=functools.partial(op.problem, order=order))
