"""A convolution by oneDNN's convolution primitive, or by its product where the window is 1x1."""

from __future__ import annotations

import functools

from primcache.core import native
from primcache.core.collector import Steps
from primcache.core.errors import Unsupported, require
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta, channels_last_order
from primcache.core.operator import Candidate, Packed, Solution, stage_unless_matching, stored_dtype
from primcache.core.primitive import Algorithm, Primitive
from primcache.core.steps import Onednn, Place
from primcache.kernels import quirks
from primcache.kernels.convolution import Convolution, Filter
from primcache.kernels.epilogue import Epilogue

# Batch and output sizes at which a weight layout must be oneDNN's choice, to count as steady.
_PROBES = ((1, 28), (1, 7), (1, 10), (8, 16), (1, 56))
_MOST_IMPLEMENTATIONS = 3


def _as_product(problem: Convolution) -> Solution:
    """Its packed format suits every size."""
    weight = problem.weight
    if isinstance(weight, Packed):
        product = problem.as_product("packed")
        return problem.solution(product.add_steps, format=product.format())
    product = problem.as_product("by column" if min(weight.shape[:2]) > 1 else "by row")
    stage = stage_unless_matching(weight, Meta.dense(weight.shape, weight.dtype))
    return problem.solution(product.add_steps, stage)


@functools.lru_cache(1024)
def _steady_format(filter: Filter, threads: int) -> WeightFormat | None:
    """That of the fastest implementation which wants the same one at every input size."""
    probes = []
    for batch, size in _PROBES:
        parts = zip(filter.overhangs, filter.strides, strict=True)
        sizes = (max((size - 1) * stride + overhang, 1) for overhang, stride in parts)
        probes.append(filter.primitive((batch, filter.channels, *sizes), Epilogue(), threads))
    for skip in range(_MOST_IMPLEMENTATIONS):
        asked = (probe._replace(threads=threads, skip=skip, choose_layout=True) for probe in probes)
        first, *others = map(WeightFormat.chosen, map(quirks.past_leaks, asked))
        try:
            if all(first.is_like(other) for other in others):
                return first
        except Unsupported:
            break
    return None


def _kernel(problem: Convolution, format: WeightFormat | None) -> Primitive:
    """For weights in a format, or in that of its choice. It may leave out the activation."""
    asked = problem.primitive()._replace(
        layout_of=format.chosen_for if format else None, choose_layout=not format
    )
    fused = quirks.past_leaks(asked)
    if not quirks.must_activate_apart(fused):
        return fused
    sums = problem.epilogue.sums_for(asked.result)
    return quirks.past_leaks(asked._replace(algorithm=Algorithm(), result=sums))


def _directly(problem: Convolution) -> Solution:
    filter, weight, epilogue = problem.filter, problem.weight, problem.epilogue
    # oneDNN skips the padding, where torch multiplies an infinite or NaN weight by zero.
    checks_weights = filter.is_padded and not (isinstance(weight, Packed) and weight.finite)
    format = stage = None
    if isinstance(weight, Packed):
        format = None if checks_weights else _steady_format(filter, problem.threads)
        weight = weight.values
    kernel = _kernel(problem, format)
    if format and not native.implementation(kernel):
        format, kernel = None, _kernel(problem, None)
    plain = filter.weights()
    if not format:
        stage = stage_unless_matching(weight, Meta.dense(weight.shape, weight.dtype))
    if stage and weight.is_dense_in(channels_last_order(len(weight.shape))):
        plain, stage = filter.weights(channels_last=True), None

    def add_steps(steps: Steps, source: Place, result: Place, residual: Place) -> None:
        weights, bias = steps.slot(1, plain), steps.slot(2, kernel.bias)
        if checks_weights:
            steps.guard(weights, plain, quirks.FINITE)
        if not format:
            wanted = WeightFormat.chosen(kernel)
            arranged = steps.scratch(wanted.nbytes)
            steps.add(Onednn(wanted.reorder_from(plain), weights, arranged))
            weights = arranged
        epilogue.watch(steps)
        sums = result if kernel.result.dtype == filter.dtype else steps.scratch(kernel.result.span)
        steps.add(Onednn(kernel, source, sums, weights, bias, residual))
        if kernel.algorithm != epilogue.activation:
            epilogue.activate(steps, sums, kernel.result, kernel.threads)
        if sums != result:
            rounded = kernel.result._replace(dtype=filter.dtype)
            rounding = Primitive("reorder", kernel.threads, kernel.result, rounded)
            steps.add(Onednn(rounding, sums, result))

    return problem.solution(add_steps, stage, format)


def _solve(problem: Convolution) -> Solution:
    stored = stored_dtype(problem)
    require(stored == problem.filter.dtype, f"oneDNN alone has no {stored} convolution here")
    return _as_product(problem) if problem.filter.is_pointwise else _directly(problem)


ONEDNN = Candidate("onednn", _solve)
