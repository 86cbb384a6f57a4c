"""How a packed weight lies in memory, and the steps that put it there and read it back."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core import native
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32, INT8, DType
from primcache.core.layout import Meta
from primcache.core.primitive import LAID_OUT, Primitive
from primcache.core.steps import RESULT, Convert, Copy, Matrix, Onednn, Pack, Place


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
    isa: int = 0
    """For the steps that pack it, whose bytes it doesn't change."""

    @classmethod
    def chosen(cls, primitive: Primitive) -> WeightFormat:
        assert primitive.weights is not None
        return cls(primitive.weights, primitive.threads, primitive._replace(choose_layout=True))

    @classmethod
    def of_matrix(cls, matrix: Matrix, threads: int, isa: int = 0) -> WeightFormat:
        values = Meta.dense((matrix.columns, matrix.inner), FLOAT32)
        return cls(values, threads, matrix=matrix, isa=isa)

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

        `plain` has the shape of `values`, and their dtype too unless there is a `matrix`.
        """
        steps = Steps()
        place, packed = (RESULT, Place(0)) if unpacks else (Place(0), RESULT)
        steps.slot(place.slot, plain)

        def reorder(meta: Meta, loose: Place, laid_out: Place) -> None:
            forward = self.reorder_from(meta)
            backward = forward._replace(source=forward.result, result=meta)
            steps.add(
                Onednn(backward, laid_out, loose) if unpacks else Onednn(forward, loose, laid_out)
            )

        if self.matrix:
            tail, total = native.matrix_bytes(self.matrix)
            own = steps.scratch(total) if self.chosen_for else packed
            steps.add(Pack(self.isa, self.threads, self.matrix, own, place, plain, unpacks))
            if self.chosen_for:
                assert self.chosen_for.weights is not None
                reorder(Meta.dense(self.chosen_for.weights.shape, INT8), own, packed)
                tails = own.after(tail), packed.after(self.laid_out_bytes)
                source, result = reversed(tails) if unpacks else tails
                steps.add(Copy(source, result, total - tail))
        elif self.narrowed:
            wide, count = steps.scratch(self.laid_out_bytes), self.laid_out_bytes // 4
            reorder(plain, place, wide)
            ends = (wide, FLOAT32), (packed, self.narrowed)
            first, last = reversed(ends) if unpacks else ends
            steps.add(Convert(self.isa, self.threads, *first, *last, count))
        else:
            reorder(plain, place, packed)
        if unpacks:
            steps.items.reverse()
        return steps
