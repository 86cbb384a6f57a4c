"""Which steps of a program may skip padded positions.

`padding` marks the tensors whose rows are a batch's positions. From there, those rows are followed
through the steps that keep each in its place.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph

from primcache.core.program import NOTHING, Kind, Value
from primcache.models.padding import skipping

_ROW_BY_ROW = "linear", "layer_norm", "rms_norm"


def take_marks(graph: Graph) -> None:
    """Notes in each marked node's ``meta`` which node has its flags."""
    for mark in graph.find_nodes(op="call_function", target=skipping.MARK_ROWS):
        rows, kept = mark.args
        rows.meta["kept"] = kept
        graph.erase_node(mark)


class PaddedRows:
    """For each value that has them, the dimension of the positions. The batch is the first."""

    def __init__(self) -> None:
        self._dims: dict[int, int] = {}

    def mark(self, index: int) -> None:
        self._dims[index] = 1

    def follow(self, index: int, value: Value, operand_sizes: Sequence[Sequence[int]]) -> int:
        """Takes the next value. Gives the dimension in which its step may skip, if it may."""
        dims = [self._dims.get(operand, NOTHING) for operand in value.operands]
        dim = _dim_of_result(value, dims, operand_sizes)
        if not 0 < dim < len(value.sizes) - 1:
            return NOTHING
        self._dims[index] = dim
        name = value.step.op.name if value.step and value.kind == Kind.CALL else ""
        attends_to_itself = name == "attention" and dims[:3] == [2, 2, 2] and len(value.sizes) == 4
        return (
            dim if attends_to_itself or (name in _ROW_BY_ROW and len(value.sizes) == 3) else NOTHING
        )


def _dim_of_result(value: Value, dims: Sequence[int], sizes: Sequence[Sequence[int]]) -> int:
    if value.kind == Kind.ARRANGEMENT:
        if dims[0] not in value.dims or dims[0] < 0 or value.dims[0] != 0:
            return NOTHING
        dim = value.dims.index(dims[0])
        is_whole = (value.sizes[0], value.sizes[dim]) == (sizes[0][0], sizes[0][dims[0]])
        return dim if is_whole else NOTHING
    assert value.step is not None
    op = value.step.op
    if value.kind != Kind.CALL or op.name in (*_ROW_BY_ROW, "attention", "rotary"):
        slots = [0, 3] if op.name == "linear" else [0]  # its residual is a witness too
    elif op.family in ("activation", "elementwise") or op.name in ("gate", "scale", "cat"):
        slots = list(range(len(dims)))
    else:
        return NOTHING
    for slot in slots:
        leading = dims[slot] + 1
        has_rank = value.kind != Kind.CALL or len(sizes[slot]) == len(value.sizes)
        if leading and has_rank and sizes[slot][:leading] == value.sizes[:leading]:
            return dims[slot]
    return NOTHING
