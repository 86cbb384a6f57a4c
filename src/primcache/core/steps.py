"""A record for each kind of step in a plan. Their fields mirror the structs in ``native/api``."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core.dtypes import FLOAT32, DType
from primcache.core.layout import Dims, Meta
from primcache.core.primitive import Primitive


class Place(NamedTuple):
    slot: int
    offset: int = 0

    def after(self, count: int) -> Place:
        return Place(self.slot, self.offset + count)


ABSENT, RESULT, SCRATCH, NUMBER = Place(-1), Place(4), Place(5), Place(6)


class Grid(NamedTuple):
    """The three-dimensional grid of places at which a move repeats. Strides are in bytes."""

    sizes: Dims = (1, 1, 1)
    source: Dims = (0, 0, 0)
    result: Dims = (0, 0, 0)


class Typed(NamedTuple):
    """An operand of a kernel that takes its sizes and strides with each call."""

    slot: int = ABSENT.slot
    dtype: DType = FLOAT32


class Onednn(NamedTuple):
    kernel: Primitive
    source: Place
    result: Place
    weights: Place = ABSENT
    bias: Place = ABSENT
    residual: Place = ABSENT
    moments: Place = ABSENT
    actual: Primitive | None = None


class CheckMoments(NamedTuple):
    moments: Place
    rows: int
    epsilon: float


class Copy(NamedTuple):
    source: Place
    result: Place
    bytes: int
    grid: Grid = Grid()


class Concatenate(NamedTuple):
    dim: int
    itemsize: int


class IndexCopy(NamedTuple):
    dim: int
    itemsize: int


class Fill(NamedTuple):
    result: Place
    bytes: int
    grid: Grid = Grid()
    value: float = 0.0


class Mask(NamedTuple):
    mask: Place
    dtype: DType
    scores: Place
    length: int
    grid: Grid


class Attention(NamedTuple):
    dtype: DType
    mask_dtype: DType
    scale: float
    is_causal: bool


class RmsNorm(NamedTuple):
    source: Typed
    weight: Typed
    result: Typed
    epsilon: float
    rounds_before_weight: bool
    adds_one_to_weight: bool


class LayerNorm(NamedTuple):
    source: Typed
    weight: Place
    bias: Place
    parameter_dtype: DType
    epsilon: float


class Rotary(NamedTuple):
    dtype: DType


class GroupNorm(NamedTuple):
    groups: int
    is_channels_last: bool
    epsilon: float
    dtype: DType
    parameter_dtype: DType
    weight: Place
    bias: Place


class Softmax(NamedTuple):
    source: Typed
    scale: Typed
    mask: Typed
    result: Typed
    is_log: bool


class Pointwise(NamedTuple):
    function: str
    parameters: tuple[float, ...]
    first: Typed
    second: Typed
    result: Typed


class Moments(NamedTuple):
    dtype: DType
    source: Place
    moments: Place
    rows: int
    columns: int


class Convert(NamedTuple):
    source: Place
    source_dtype: DType
    result: Place
    result_dtype: DType
    count: int  # type: ignore[assignment]  # no step is searched as a tuple


class Matrix(NamedTuple):
    """A packed weight of our own products."""

    dtype: DType
    columns: int
    inner: int


class Pack(NamedTuple):
    matrix: Matrix
    packed: Place
    plain: Place
    layout: Meta
    unpacks: bool


class Finish(NamedTuple):
    dtype: DType
    result: Place
    bias: Place
    residual: Place
    function: str
    parameters: tuple[float, ...]
    has_scale: bool = False


class Product(NamedTuple):
    matrix: Matrix
    finish: Finish
    uses_dot: bool


class Convolution(NamedTuple):
    product: Product
    rank: int
    window: Dims
    strides: Dims
    dilations: Dims
    pad_before: Dims
    groups: int
    by_winograd: bool


class Recurrence(NamedTuple):
    matrix: Matrix
    is_lstm: bool
    directions: int


class Quantize(NamedTuple):
    rows: int
    inner: int
    dtype: DType
    source: Place
    values: Place
    scales: Place


class Rescale(NamedTuple):
    rows: int
    matrix: Matrix
    sums: Place
    scales: Place
    tail: Place
    finish: Finish


_Move = Copy | Concatenate | IndexCopy | Fill | Mask | Convert | Pack
_Product = Product | Convolution | Recurrence | Quantize | Rescale | Attention
_Rows = Softmax | Rotary | Pointwise | Moments | LayerNorm | RmsNorm | GroupNorm
Step = Onednn | CheckMoments | _Move | _Product | _Rows
