"""A model's 3x3 convolutions by Winograd's method, which needs 4/9 of the multiplications.

Its rounding error follows the largest products in a window, not each one, so the public
convolutions never use it.
"""

from __future__ import annotations

from primcache.core import library, native
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.operator import Candidate, Packed, Solution
from primcache.core.primitive import Algorithm, Primitive
from primcache.core.steps import Place, Winograd
from primcache.kernels import processor
from primcache.kernels.convolution import Convolution

# Past these, transforming the filters takes the time that the products save.
_CHANNELS, _OUTPUTS = range(64, 257, 16), range(64, 257, 64)
_BLOCK, _PLANES = 64, 16
_CHUNK_STEP = 6
"""The rows that oneDNN keeps in registers."""


def _product(tiles: int, channels: int) -> Primitive:
    matrices = (tiles, channels), (tiles, _BLOCK), (channels, _BLOCK)
    source, result, weights = (Meta.dense((_PLANES, *each), FLOAT32) for each in matrices)
    return Primitive("matmul", 1, source, result, weights)


def _is_faster(problem: Convolution) -> object:
    filter, weight = problem.filter, problem.weight
    outputs, channels, *window = filter.weight_shape
    return (
        isinstance(weight, Packed)
        and weight.of_model
        and weight.finite
        and (window, filter.strides, filter.dilations, filter.groups) == ([3, 3], (1, 1), (1, 1), 1)
        and channels in _CHANNELS
        and outputs in _OUTPUTS
        and filter.dtype == weight.stored == FLOAT32
        and problem.epilogue.activation in (Algorithm(), Algorithm("eltwise_relu"))
        and library.has_avx2()
        and native.implementation(_product(_CHUNK_STEP, channels))
    )


def _chunk(convolution: Primitive) -> int:
    """How many tiles a thread takes at once, such that all threads get equal work."""
    batch, outputs, height, width = convolution.result.shape
    tiles = batch * -(-height // 2) * -(-width // 2)
    blocks = outputs // _BLOCK
    # Small chunks stay in the cache, but each reads all the filters again.
    chunks = -(-tiles // max(66, 24 * blocks))
    while chunks * blocks % convolution.threads:
        chunks += 1
    return -(-tiles // (chunks * _CHUNK_STEP)) * _CHUNK_STEP


def _solve(problem: Convolution) -> Solution:
    convolution = problem.primitive()
    (outputs, channels, *_), chunk = problem.filter.weight_shape, _chunk(convolution)

    def add_steps(steps: Steps, source: Place, result: Place, residual: Place) -> None:
        weights, bias = steps.slot(1, convolution.weights), steps.slot(2, convolution.bias)
        isa, product = processor.isa(proven="avx512"), _product(chunk, channels)
        steps.add(
            Winograd(isa, convolution, product, chunk, source, result, weights, bias, residual)
        )

    blocks = Meta.dense((outputs // _BLOCK, _BLOCK, 9 * channels), FLOAT32, (0, 2, 1))
    return problem.solution(add_steps, format=WeightFormat(blocks, problem.threads))


WINOGRAD = Candidate("primcache:winograd", _solve, _is_faster)
