"""Transposed convolutions."""

from __future__ import annotations

import math
from typing import NamedTuple

from primcache.core import window_steps
from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32
from primcache.core.formats import WeightFormat
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Candidate, Packed, Solution, stage_unless_matching
from primcache.core.primitive import SERIAL_MULTIPLICATIONS, Primitive, threads_for
from primcache.core.steps import ABSENT, RESULT, Matrix, Onednn, Place
from primcache.core.window_steps import in_3d
from primcache.kernels import images, quirks


class Transposed(NamedTuple):
    source: Meta
    weight: Meta | Packed
    """As torch has it, or a model's matrix of taps and outputs by inputs."""
    bias: Meta | None
    window: Dims
    strides: Dims
    dilations: Dims
    padding: Dims
    output_padding: Dims
    groups: int
    result: Meta
    threads: int

    @property
    def values(self) -> Meta:
        return self.weight.values if isinstance(self.weight, Packed) else self.weight

    @property
    def family(self) -> object:
        return self.values.shape

    @property
    def is_depthwise(self) -> bool:
        """Whether each of several channels gives one, by a plain weight."""
        shape = self.values.shape
        return isinstance(self.weight, Meta) and self.groups > 1 and shape[:2] == (self.groups, 1)


def _by_our_kernel(problem: Transposed) -> Solution:
    """A matrix without columns stands for a depthwise weight, which is read as it lies."""
    matrix, format, bias = Matrix(FLOAT32, 0, 0), None, problem.bias
    if isinstance(problem.weight, Packed):
        matrix = Matrix(problem.weight.stored, *problem.values.shape)
        format = WeightFormat.of_matrix(matrix, problem.threads)
    assert format or problem.is_depthwise
    step = window_steps.TransposedConvolution(
        matrix,
        problem.result.dtype,
        Place(2) if bias else ABSENT,
        len(problem.window),
        in_3d(problem.window),
        in_3d(problem.strides),
        in_3d(problem.dilations),
        in_3d(problem.padding, 0),
    )
    return Solution(
        Steps(step),
        (
            None,
            None,
            stage_unless_matching(bias, Meta.dense(bias.shape, bias.dtype)) if bias else None,
        ),
        format=format,
        is_sizeless=True,
        reads_shapes=True,
        writes_any_strides=True,
    )


def _plain_weights(problem: Transposed, inputs: int, outputs: int) -> Meta:
    """The dense weight, in oneDNN's dimensions: any groups, outputs, inputs, and the window."""
    groups, taps = problem.groups, range(3, 3 + len(problem.window))
    shape = groups, outputs // groups, inputs // groups, *problem.window
    order = (0, *taps, 1, 2) if isinstance(problem.weight, Packed) else (0, 2, 1, *taps)
    strides = Meta.dense(shape, FLOAT32, order).strides
    return Meta(shape[groups == 1 :], strides[groups == 1 :], FLOAT32)


def _by_onednn(problem: Transposed) -> Solution:
    rank = len(problem.window)
    source, result = (images.for_onednn(each, rank) for each in (problem.source, problem.result))
    plain = _plain_weights(problem, source.shape[1], result.shape[1])
    work = source.numel * math.prod(plain.shape) // source.shape[1]
    parts = zip(problem.padding, problem.output_padding, strict=True)
    kernel = Primitive(
        "deconvolution",
        threads_for(work, problem.threads, SERIAL_MULTIPLICATIONS),
        source,
        result,
        plain,
        problem.bias and Meta.dense(problem.bias.shape, FLOAT32),
        strides=problem.strides,
        dilations=problem.dilations,
        pad_before=problem.padding,
        pad_after=tuple(pad - extra for pad, extra in parts),
        choose_layout=True,
    )
    kernel = quirks.past_brgemm(kernel)
    steps, format = Steps(), WeightFormat.chosen(kernel)
    weights, arranged = steps.slot(1, plain), steps.scratch(format.nbytes)
    steps.add(Onednn(format.reorder_from(plain), weights, arranged))
    places = steps.slot(0, source), steps.slot(RESULT.slot, result), arranged
    steps.add(Onednn(kernel, *places, steps.slot(2, kernel.bias)))
    # Some kernels multiply a weight by the zeros between the source's positions.
    steps.guard(weights, plain, quirks.FINITE)
    stages = (
        stage_unless_matching(meta, Meta.dense(meta.shape, FLOAT32)) if meta else None
        for meta in (problem.values, problem.bias)
    )
    return images.solution(steps, problem.source, problem.result, rank, *stages)


OURS = Candidate("primcache:transposed", _by_our_kernel)
ONEDNN = Candidate("onednn", _by_onednn)
