"""How a packed weight lies in memory, and the steps that put it there and read it back."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import native
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32, INT8, DType
from primcache.core.layout import Meta
from primcache.core.primitive import LAID_OUT, Primitive
from primcache.core.steps import RESULT, Convert, Copy, Grid, Matrix, Onednn, Pack, Place

_PANEL_COLUMNS = 16
"""As in ``native/kernels/formats/weights/int8.hpp``, where each has four int8 in a row."""


class WeightFormat(NamedTuple):
    """Strides, a layout of oneDNN's choice, or that of our own products."""

    values: Meta
    """In the shape that its kernel gives it. The strides hold unless oneDNN or `matrix` decides."""
    threads: int
    chosen_for: Primitive | None = None
    """The primitive for which oneDNN chooses a blocked layout."""
    narrowed: DType | None = None
    """Each float32 of the layout is stored in this type, and widened again by every call."""
    matrix: Matrix | None = None
    """With `chosen_for`, its int8 values are in oneDNN's layout, and its tail follows them."""

    @classmethod
    def chosen(cls, primitive: Primitive) -> WeightFormat:
        assert primitive.weights is not None
        return cls(primitive.weights, primitive.threads, primitive._replace(choose_layout=True))

    @classmethod
    def of_matrix(cls, matrix: Matrix, threads: int) -> WeightFormat:
        """A filter's inputs go by the window's taps, and then by channel."""
        values = Meta.dense((matrix.columns, matrix.inner), FLOAT32)
        return cls(values, threads, matrix=matrix)

    @property
    def laid_out_bytes(self) -> int:
        """Of the values in oneDNN's layout or at their strides, before any narrowing."""
        return native.choose(self.chosen_for).weights_bytes if self.chosen_for else self.values.span

    @property
    def nbytes(self) -> int:
        if self.matrix:
            tail, total = native.matrix_bytes(self.matrix)
            return self.laid_out_bytes + total - tail if self.chosen_for else total
        return self.laid_out_bytes // 2 if self.narrowed else self.laid_out_bytes

    @property
    def in_panels(self) -> WeightFormat:
        """The same matrix as our own products read it, whose bytes are the same everywhere."""
        return self._replace(chosen_for=None)

    def is_like(self, other: WeightFormat) -> bool:
        """Whether a weight has the same bytes in both."""
        if (self.narrowed, self.matrix) != (other.narrowed, other.matrix):
            return False
        if self.chosen_for and other.chosen_for:
            return native.choose(self.chosen_for).has_layout_of(native.choose(other.chosen_for))
        is_strided_alike = bool(self.matrix) or self.values == other.values
        return self.chosen_for == other.chosen_for and is_strided_alike

    def reorder_from(self, source: Meta) -> Primitive:
        result = LAID_OUT if self.chosen_for else self.values
        return Primitive("reorder", self.threads, source, result, layout_of=self.chosen_for)

    def transfer(self, plain: Meta, unpacks: bool) -> Steps:
        """Steps from `plain` in slot 0 to this format in the result, or the other way.

        `plain` has the shape of `values`, and their dtype too unless there is a `matrix`. For a
        matrix in oneDNN's layout it is the bytes `in_panels`, so that nothing is rounded again.
        """
        steps = Steps()
        steps.threads = self.threads
        place, packed = (RESULT, Place(0)) if unpacks else (Place(0), RESULT)
        steps.slot(place.slot, plain)

        def reorder(meta: Meta, loose: Place, laid_out: Place) -> None:
            forward = self.reorder_from(meta)
            backward = forward._replace(source=forward.result, result=meta)
            steps.add(
                Onednn(backward, laid_out, loose) if unpacks else Onednn(forward, loose, laid_out)
            )

        def copy(loose: Place, laid_out: Place, size: int, grid: Grid) -> None:
            backward = Copy(laid_out, loose, size, Grid(grid.sizes, grid.result, grid.source))
            steps.add(backward if unpacks else Copy(loose, laid_out, size, grid))

        if self.matrix and self.chosen_for:
            tail, total = native.matrix_bytes(self.matrix)
            length = native.rotated_size(self.matrix.inner)
            panel, dense = _PANEL_COLUMNS * length, steps.scratch(tail)
            sizes = tail // panel, _PANEL_COLUMNS, length // 4
            copy(place, dense, 4, Grid(sizes, (panel, 4, 4 * _PANEL_COLUMNS), (panel, length, 4)))
            reorder(Meta.dense((self.matrix.columns, length), INT8), dense, packed)
            copy(place.after(tail), packed.after(self.laid_out_bytes), total - tail, Grid())
        elif self.matrix:
            steps.add(Pack(self.matrix, packed, place, plain, unpacks))
        elif self.narrowed:
            wide, count = steps.scratch(self.laid_out_bytes), self.laid_out_bytes // 4
            reorder(plain, place, wide)
            ends = (wide, FLOAT32), (packed, self.narrowed)
            first, last = reversed(ends) if unpacks else ends
            steps.add(Convert(*first, *last, count))
        else:
            reorder(plain, place, packed)
        if unpacks:
            steps.items.reverse()
        return steps
