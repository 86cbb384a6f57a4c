"""Rows times a weight matrix, with a set of kernels that doesn't grow with the row count.

Cached and bypassed calls take the same steps, so they give the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from primcache.core import native
from primcache.core.collector import Steps
from primcache.core.dtypes import DType
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.primitive import RUN_TIME, SERIAL_MULTIPLICATIONS, Primitive, threads_for
from primcache.core.steps import Copy, Fill, Onednn, Place
from primcache.kernels.epilogue import Epilogue

WHOLE_TILES = (2048, 512, 256, 128)
LAST_TILES = (1, 2, *range(4, 64, 4), *range(64, 129, 8))
"""The rest of the rows are padded up to one of these, which wastes 3 rows in 70 on average."""

_LAYOUT_ROWS = 128

WeightForm = Literal["packed", "by column", "by row"]
"""``by column`` is how `linear` stores its weight: each output's coefficients side by side."""


def tiles(rows: int) -> Iterator[tuple[int, int, int]]:
    """The first row, the row count, and the kernel's row count of each tile."""
    start = 0
    for size in WHOLE_TILES:
        while rows - start >= size:
            yield start, size, size
            start += size
    if rest := rows - start:
        yield start, rest, next(size for size in LAST_TILES if size >= rest)


@functools.lru_cache(1024)
def _packed_format(
    inner: int, columns: int, dtypes: tuple[DType, ...], threads: int
) -> WeightFormat:
    """Every row count shares it. `dtypes` are the source's, the weights' and the result's."""
    shapes = (_LAYOUT_ROWS, inner), (columns, inner), (_LAYOUT_ROWS, columns)
    source, weights, result = map(Meta.dense, shapes, dtypes)
    return WeightFormat.chosen(Primitive("inner_product", threads, source, result, weights))


class RowProduct(NamedTuple):
    rows: int
    inner: int
    columns: int
    dtype: DType
    threads: int
    weights: WeightForm
    epilogue: Epilogue = Epilogue()
    source_by_column: bool = False
    method: Literal["tiles", "run-time rows", "one kernel"] = "tiles"
    slots: tuple[int, int, int, int] = (0, 1, 2, 3)
    """Which operands are the source, the weights, the bias and the residual."""
    factors: tuple[DType, DType] | None = None
    """Of the source and packed weights, where they are not `dtype` as everything else is."""

    @property
    def _dtypes(self) -> tuple[DType, DType, DType]:
        return *(self.factors or (self.dtype, self.dtype)), self.dtype

    def format(self) -> WeightFormat | None:
        if self.weights != "packed":
            return None
        return _packed_format(self.inner, self.columns, self._dtypes, self.threads)

    def shape_free(self) -> RowProduct | None:
        """This product by its fastest shape-free method; None if its source must be by row."""
        if self.weights == "packed":
            return self
        # brgemm beats the run-time gemm kernel on linear's layout, except for a single row.
        prefers_tiles = self.weights == "by column" and self.rows > 1 and not self.source_by_column
        if prefers_tiles and _implementation(self._primitive(_LAYOUT_ROWS)).startswith("brg"):
            return self
        if not self.epilogue.has_residual and _implementation(self._primitive(RUN_TIME)):
            return self._replace(method="run-time rows")
        return None if self.source_by_column else self

    def _primitive(self, rows: int) -> Primitive:
        (of_source, of_weights, dtype), columns, epilogue = (
            self._dtypes,
            self.columns,
            self.epilogue,
        )
        # A source by column is a weight's gradient, where it is the inner size that keeps changing.
        inner = RUN_TIME if self.source_by_column and rows == RUN_TIME else self.inner
        source = Meta((rows, inner), (1, rows) if self.source_by_column else (inner, 1), of_source)
        result = Meta((rows, columns), (columns, 1), dtype)
        if self.weights == "packed":
            weights, bias = Meta.dense((columns, inner), of_weights), Meta.dense((columns,), dtype)
        else:
            strides = (1, inner) if self.weights == "by column" else (columns, 1)
            weights, bias = Meta((inner, columns), strides, dtype), Meta.dense((1, columns), dtype)
        format = self.format()
        work = (self.rows if rows == RUN_TIME else rows) * self.inner * columns
        return Primitive(
            "inner_product" if self.weights == "packed" else "matmul",
            threads_for(work, self.threads, SERIAL_MULTIPLICATIONS),
            source,
            result,
            weights,
            bias if epilogue.has_bias else None,
            result if epilogue.has_residual else None,
            epilogue.activation,
            epilogue.scale,
            layout_of=format and format.chosen_for,
        )

    def add_steps(self, steps: Steps, source: Place, result: Place, residual: Place) -> None:
        # The size serves only to realign an operand, which a packed one never needs.
        weights = steps.slot(self.slots[1], Meta.dense((self.inner, self.columns), self._dtypes[1]))
        row = Meta.dense((self.columns,), self.dtype)
        bias = steps.slot(self.slots[2], row if self.epilogue.has_bias else None)
        self.epilogue.watch(steps)
        if self.method != "tiles":
            exact = self._primitive(self.rows)
            if self.method == "one kernel":
                steps.add(Onednn(exact, source, result, weights, bias, residual))
            else:
                steps.add(
                    Onednn(self._primitive(RUN_TIME), source, result, weights, bias, actual=exact)
                )
            return

        source_row, result_row = self.inner * self._dtypes[0].itemsize, row.span

        def padded(place: Place, row_bytes: int, rows: int, size: int) -> Place:
            copy = steps.scratch(size * row_bytes)
            steps.add(Copy(place, copy, rows * row_bytes))
            steps.add(Fill(copy.after(rows * row_bytes), (size - rows) * row_bytes))
            return copy

        for start, rows, size in tiles(self.rows):
            reads = source.after(start * source_row)
            adds = residual.after(start * result_row)
            writes = final = result.after(start * result_row)
            if size != rows:
                reads = padded(reads, source_row, rows, size)
                if self.epilogue.has_residual:
                    adds = padded(adds, result_row, rows, size)
                writes = steps.scratch(size * result_row)
            steps.add(Onednn(self._primitive(size), reads, writes, weights, bias, adds))
            if size != rows:
                steps.add(Copy(writes, final, rows * result_row))


_implementation = functools.lru_cache(1024)(native.implementation)
