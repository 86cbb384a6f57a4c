"""Writes the program for some of a graph's nodes.

Only a program's outputs must lie as they would in eager. Inside it, convolutions keep their
channels last.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from primcache.core.errors import Unsupported, require
from primcache.core.layout import Dims, Meta, channels_last_order
from primcache.core.operator import Call, Operator
from primcache.core.program import NOTHING, Kind, Program, Value
from primcache.models.graph import nodes, views
from primcache.models.graph.nodes import example
from primcache.models.graph.sizes import SYMBOLIC, Sizes
from primcache.models.layers import LAYERS
from primcache.models.programs import glue
from primcache.models.programs.joining import Joins
from primcache.models.programs.runner import Inputs
from primcache.models.programs.shuffling import add_shuffle, shuffle_of
from primcache.models.programs.values import PARTS, Bias, Constant, Values, order_of, traced
from primcache.models.weights.registry import Source
from primcache.ops.decoder import CAT


class StandIn(NamedTuple):
    """What a layer's ``call`` gets in place of a tensor."""

    value: int
    shape: tuple[Any, ...] = ()

    def dim(self) -> int:
        return len(self.shape)


class _Weight(NamedTuple):
    """Stands for a packed weight. Of `values`, only the rank is sure."""

    value: int
    values: Meta

    @property
    def shape(self) -> Dims:
        return self.values.shape


def build(
    steps: Sequence[Node], inside: set[Node], outputs: Sequence[Node], numbers: Mapping[Any, Node]
) -> tuple[Program, Inputs]:
    """`inside` has the steps and the views that they read. May raise `Unsupported`."""
    return _Builder(steps, inside, outputs, numbers).finish()


class _Builder:
    def __init__(
        self,
        steps: Sequence[Node],
        inside: set[Node],
        outputs: Sequence[Node],
        numbers: Mapping[Any, Node],
    ) -> None:
        self._inside, self._outputs, self._numbers = inside, outputs, numbers
        self._values = Values(Sizes(self._number_input))
        self._joins = Joins(self._values, steps, outputs)
        self._indices: dict[object, int] = {}
        for node in steps:
            self._add(node)

    def finish(self) -> tuple[Program, Inputs]:
        values, indices = self._values, [self._indices[node] for node in self._outputs]
        return values.program(
            [
                values.in_order(node, index, order_of(node)) if index in values.moved else index
                for node, index in zip(self._outputs, indices, strict=True)
            ]
        )

    def _add(self, node: Node) -> None:
        """Views are added as they are read."""
        if shuffle := shuffle_of(node):
            index = add_shuffle(self._values, node, shuffle, self._index_of(shuffle.source))
            self._note(node, index)
            return
        positional, named = self._arguments(node)
        if make := glue.call_of(node):
            call = make(*positional, **named)
        else:
            layer = LAYERS[node.target]
            assert layer.call is not None
            source = layer.source and layer.source(*node.args, **node.kwargs)
            call = layer.call(source and self._derived(source), *positional, **named)
        if call[0] is CAT:
            index = self._joins.concatenate(node, [part.value for part in call[1]], call[2][0])
        elif call[0].takes_order:
            index = self._call_on_images(node, call, is_glue=bool(make))
        else:
            index = self._call(node, call, is_glue=bool(make))
        self._note(node, index)

    def _note(self, node: Node, index: int) -> None:
        self._indices[node] = index
        if (kept := node.meta.get("kept")) is not None and kept not in self._inside:
            self._values.mark_rows(index, self._index_of(kept))

    def _index_of(self, argument: Any) -> int:
        append = self._values.append
        if not isinstance(argument, Node):
            return append(Constant(argument))
        if argument not in self._indices:
            shape = example(argument).shape if nodes.is_tensor(argument) else ()
            is_view = argument in self._inside
            self._note(argument, self._view(argument) if is_view else append(argument, shape))
        return self._indices[argument]

    def _number_input(self, term: Any) -> int | None:
        if (node := self._numbers.get(term)) is None:
            return None
        self._values.read.add(index := self._index_of(node))
        return index

    def _arguments(self, node: Node) -> Any:
        def stand_in(argument: Node) -> Any:
            if nodes.is_tensor(argument):
                return StandIn(self._index_of(argument), tuple(example(argument).shape))
            require(example(argument) is not None, "an argument's value is unknown")
            return example(argument)

        return map_arg((node.args, node.kwargs), stand_in)

    def _derived(self, source: Source) -> tuple[Any, Any]:
        parts: Any = {part: [*map(self._index_of, getattr(source, part))] for part in PARTS}
        weight, bias = self._values.append(source._replace(**parts)), self._values.append(Bias())
        stored = traced(source.parameters[0])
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

    def _call(self, node: Node, call: Call, is_glue: bool, is_last: bool | None = None) -> int:
        """`is_last` says whether its result has its channels last, unless its operands decide."""
        values, operands = self._values, [*map(self._operand, call[1])]
        step = values.step(node, call[0], operands, call[2], is_glue)
        if is_last is None:
            is_last_in_eager = order_of(node) == channels_last_order(example(node).dim())
            is_last = is_last_in_eager or not values.moved.isdisjoint(operands)
        if glue.writes(node):
            step = step._replace(destination=self._index_of(node.args[0]))
        elif is_last:
            step = step._replace(destination=self._joins.place_of(node))
        return values.add(Value(Kind.CALL, operands, (), step), example(node).shape)

    def _call_on_images(self, node: Node, call: Call, is_glue: bool) -> int:
        op, operands, attributes = call
        values, order = self._values, order_of(node)
        last = channels_last_order(len(order))
        if len(operands) > 1 and isinstance(operands[1], _Weight):
            prefers_last = len(order) == len(operands[1].shape)  # otherwise it has no batch
        else:  # a norm or a border only keeps the layout
            prefers_last = len(order) > 2 and operands[0].value in values.moved
            if prefers_last:
                source = StandIn(values.in_order(node, operands[0].value, last), operands[0].shape)
                operands, order = (source, *operands[1:]), last
        if prefers_last:
            if not self._inside.isdisjoint(node.users):
                order = last
            residual = operands[3] if len(operands) > 3 else None
            if residual and residual.dim() == len(last) and not values.is_placed(residual.value):
                operands = *operands[:3], StandIn(values.in_order(node, residual.value, last))
            if order != order_of(node) or operands[0].value in values.moved:
                op = _with_result_in(order, op)
        index = self._call(
            node, (op, operands, attributes), is_glue, prefers_last and order == last
        )
        if order != order_of(node):
            values.moved.add(index)
        return index

    def _view(self, node: Node) -> int:
        view = views.view_of(node)
        if view is None:
            raise Unsupported("unimplemented", "a weight is derived from a size")
        base, shape = self._index_of(view.base), example(node).shape
        if view.kind != Kind.ARRANGEMENT:
            return self._values.copied_if_need_be(node, view.kind, base, shape)
        return self._values.arranged(base, shape, view.dims, view.steps, view.starts)


@functools.cache
def _with_result_in(order: Dims, op: Operator) -> Operator:
    return dataclasses.replace(op, problem=functools.partial(op.problem, order=order))
