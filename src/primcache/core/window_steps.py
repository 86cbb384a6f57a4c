"""The records of the steps in ``native/api/windows.h``."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from primcache.core.dtypes import DType
from primcache.core.layout import Dims
from primcache.core.steps import Matrix, Place


class Sampling(IntEnum):
    MAXIMUM = 0
    AVERAGE = 1
    ADAPTIVE_AVERAGE = 2
    NEAREST = 3
    NEAREST_EXACT = 4
    LINEAR = 5
    REFLECT = 6
    REPLICATE = 7


def in_3d(values: Dims, missing: int = 1) -> Dims:
    return (missing, missing, *values)[-3:]


class Resample(NamedTuple):
    sampling: Sampling
    dtype: DType
    rank: int
    window: Dims = (1, 1, 1)
    strides: Dims = (1, 1, 1)
    dilations: Dims = (1, 1, 1)
    padding: Dims = (0, 0, 0)
    counts_padding: bool = False
    divisor: float = 0.0
    ratios: tuple[float, ...] = (0.0, 0.0, 0.0)
    aligns_corners: bool = False
    is_channels_last: bool = False
    fuses: bool = False


class PerChannel(NamedTuple):
    dtype: DType
    parameter_dtype: DType
    statistics: Place
    weight: Place
    bias: Place
    epsilon: float
    folds_mean: bool


class TransposedConvolution(NamedTuple):
    matrix: Matrix
    dtype: DType
    bias: Place
    rank: int
    window: Dims
    strides: Dims
    dilations: Dims
    padding: Dims


WindowStep = Resample | PerChannel | TransposedConvolution
