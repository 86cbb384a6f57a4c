"""Builds every kind of plan again and again, to see what a build leaves behind."""

import gc
from functools import partial

import torch
from support import dense
from support.memory import code_bytes, heap_bytes
from support.workload import mixed_calls
from torch import nn

import primcache
from primcache.ops.unary import FUNCTIONS

HEAP_NOISE = 1024
"""For each build. The smallest of oneDNN's objects, a primitive's description, is larger."""

# Weight shapes and groups. Between them, they reach each of oneDNN's implementations.
FILTERS = (
    ((32, 16, 3, 3), 1),
    ((20, 16, 3, 3), 1),
    ((16, 3, 3, 3), 1),
    ((72, 64, 3, 3), 1),
    ((24, 8, 3, 3), 2),
    ((6, 3, 3, 3), 2),
    ((16, 1, 3, 3), 16),
    ((20, 16, 1, 1), 1),
    ((16, 16, 5), 1),
    ((16, 8, 3, 3, 3), 1),
)


def _fused(name, *operands, activations, **options):
    """The call with each activation and without, with and without a residual."""
    call = partial(getattr(primcache, name), *operands, **options)
    for activation in (None, *activations):
        for residual in (None, call()):
            label = activation, "residual" if residual is not None else None
            yield label, partial(call, activation=activation, residual=residual)


def _on_both_routes(label, call):
    """For calls that the default route gives to oneDNN only on some processors, or never."""

    def by_onednn():
        with primcache.override(route="onednn"):
            call()

    yield label, call
    yield (label, "onednn"), by_onednn


def _dense_calls(dtype, activations):
    random = partial(torch.randn, dtype=dtype)
    for packed in (False, True):
        for shape, groups in FILTERS:
            image = random(1, shape[1] * groups, *[9] * (len(shape) - 2))
            operands = image, dense.weight_for(packed, random(shape)), random(shape[0])
            options = {"padding": shape[-1] // 2, "groups": groups, "activations": activations}
            for label, call in _fused(f"conv{len(shape) - 2}d", *operands, **options):
                yield (shape, groups, packed, *label), call
        for rows in (1, 37):
            operands = random(rows, 48), dense.weight_for(packed, random(70, 48)), random(70)
            for label, call in _fused("linear", *operands, activations=activations):
                yield ("linear", rows, packed, *label), call


def _model_calls():
    """The kernels that only a model's layers reach."""
    image, tokens = torch.randn(1, 64, 9, 9), torch.randn(1, 2, 9, 16)
    convolutions = nn.Conv2d(64, 64, 3), nn.Conv2d(64, 32, 3), nn.Conv2d(64, 8, 1, bias=False)
    for layer in (*convolutions, nn.Linear(9, 20)):
        model = primcache.optimize(nn.Sequential(layer).eval())
        yield from _on_both_routes(str(layer), partial(model, image))
    for name, function, operands in (
        ("pooling", nn.MaxPool2d(2), [image.to(memory_format=torch.channels_last)]),
        ("attention", nn.functional.scaled_dot_product_attention, [tokens] * 3),
    ):
        model = torch.compile(lambda *given, f=function: f(*given), backend="primcache")
        yield name, partial(model, *operands)


def _every_call(activations):
    for dtype in dense.DTYPES:
        yield from (((dtype, *label), call) for label, call in _dense_calls(dtype, activations))
        row = torch.rand(2, 5000, dtype=dtype)
        for size in (50, 5000):
            norm = partial(primcache.layer_norm, row[:, :size], (size,))
            yield from _on_both_routes((dtype, "layer_norm", size), norm)
        heads = torch.randn(1, 2, 9, 16, dtype=dtype)
        yield (dtype, "attention"), partial(primcache.scaled_dot_product_attention, *[heads] * 3)
        yield (dtype, "rms_norm"), partial(primcache.rms_norm, heads, (16,))
        yield (dtype, "group_norm"), partial(primcache.group_norm, heads, 2)
        for precision in ("bfloat16", "int8"):
            weight = primcache.pack(torch.randn(20, 16, dtype=dtype), precision=precision)
            yield (dtype, precision), partial(primcache.linear, heads, weight)
        for name in FUNCTIONS:
            yield from _on_both_routes((dtype, name), partial(getattr(primcache, name), row))
    yield from ((call.name, call.run) for call in mixed_calls(5))
    yield from _model_calls()


def _left_behind(call, builds):
    """The bytes of heap and of code that each build of a call's plan leaves."""

    def build(count):
        for _ in range(count):
            call()
            primcache.clear()
        return heap_bytes(), code_bytes()

    before, after = build(2), build(builds)
    return [(end - start) / builds for start, end in zip(before, after, strict=True)]


def _leak(call):
    """Tables that grow once look like a leak at first, so a suspect is built more often."""
    for builds in (2, 40):
        heap, code = _left_behind(call, builds)
        if heap < HEAP_NOISE and code <= 0:
            return None
        gc.collect()
    return heap, code


@torch.no_grad()
def sweep(activations):
    """The calls that leak on the route in force, and the names of all the kernels that ran."""
    primcache.configure(capacity=0, onednn_capacity=0)
    found, kernels = {}, set()
    for label, call in _every_call(activations):
        with primcache.record() as recording:
            call()
        kernels.update(event.impl for event in recording.events)
        if leak := _leak(call):
            found[f"{label} by {recording.events[-1].impl}"] = leak
    return found, sorted(kernels)
