"""Memory stays level, however many plans are built and however many shapes arrive."""

import itertools
import json
import random

import pytest
import torch
from support import dense
from support.memory import code_bytes, heap_bytes, resident_bytes
from support.outcomes import assert_ran_in_onednn
from support.processes import run_python
from torch import nn

import primcache

MIB = 2**20
LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("isa", "routes", "activations"),
    [
        ("ALL", ["fastest"], ["relu", "gelu"]),
        ("SSE41", ["onednn"], ["relu"]),
        *(
            pytest.param(isa, ["fastest", "onednn"], list(dense.ACTIVATIONS), marks=LONG)
            for isa in ("SSE41", "AVX", "AVX2", "ALL")
        ),
    ],
)
def test_no_build_leaves_anything_behind(isa, routes, activations):
    program = f"""
        import json, torch, primcache
        from support.leaks import sweep

        torch.set_num_threads(1)
        for route in {routes}:
            primcache.configure(route=route)
            print(json.dumps(sweep({activations})))
    """
    lines = run_python(program, timeout=900, ONEDNN_MAX_CPU_ISA=isa).stdout.splitlines()
    assert len(lines) == len(routes)
    for route, (leaks, kernels) in zip(routes, map(json.loads, lines), strict=True):
        assert leaks == {}
        ours = {name for name in kernels if name.startswith("primcache:")}
        assert len(set(kernels) - ours - {""}) >= 4, kernels
        assert ("primcache:layer_norm" in ours) == (route == "fastest"), kernels


def growth_over(calls):
    """Of the heap and of generated code, with nothing cached, from the second call on."""
    primcache.configure(capacity=0, onednn_capacity=0)
    calls = iter(calls)
    with primcache.record() as recording:
        next(calls)
    assert_ran_in_onednn(*recording.events)
    before, heap, code = primcache.stats(), heap_bytes(), code_bytes()
    count = sum(1 for _ in calls)
    assert (primcache.stats() - before).bypasses["disabled"] == count
    primcache.clear()
    return heap_bytes() - heap, code_bytes() - code


@pytest.mark.parametrize("outputs", [32, 20])
@pytest.mark.parametrize("builds", [200, pytest.param(1500, marks=LONG)])
def test_building_one_convolution_again_and_again(builds, outputs):
    image, weight = torch.randn(1, 16, 12, 12), torch.randn(outputs, 16, 3, 3)
    heap, code = growth_over(
        primcache.conv2d(image, weight, padding=1, activation="relu") for _ in range(builds)
    )
    assert heap < MIB / 4
    assert code <= 0


def test_signals_of_ever_new_lengths():
    weight = primcache.pack(torch.randn(32, 16, 3))
    heap, code = growth_over(
        primcache.conv1d(torch.ones(1, 16, length), weight) for length in range(2100, 2300)
    )
    assert heap < MIB / 4
    assert code <= 0


@pytest.mark.parametrize(("sizes", "capacity"), [(899, 32), pytest.param(10_000, 1024, marks=LONG)])
@pytest.mark.parametrize("has_ours", [False, True])
def test_a_compiled_model_is_level_over_image_sizes(has_ours, sizes, capacity, monkeypatch):
    monkeypatch.setattr(
        "primcache.kernels.routing.features", lambda: {"AVX2"} if has_ours else set()
    )
    torch.set_num_threads(1)
    primcache.configure(capacity=capacity, onednn_capacity=capacity)
    model = nn.Sequential()
    for channels in ((3, 16), (16, 32), (32, 48), (48, 16)):
        model.extend([nn.Conv2d(*channels, 3, padding=1), nn.BatchNorm2d(channels[1]), nn.ReLU()])
    compiled = torch.compile(model.eval(), backend="primcache", dynamic=True)
    side = round(sizes**0.5)
    shapes = [(4 + index // side, 4 + index % side) for index in range(sizes)]
    random.Random(0).shuffle(shapes)

    before, resident, code = primcache.stats(), [], []
    with torch.no_grad():
        for index, shape in enumerate(shapes):
            compiled(torch.ones(1, 3, *shape))
            if index % 20 == 0:
                resident.append(resident_bytes())
                code.append(code_bytes())
    counted = primcache.stats() - before

    assert (counted.calls, counted.fallbacks) == (4 * sizes, {})
    with torch.no_grad(), primcache.record() as recording:
        compiled(torch.ones(1, 3, 9, 9))
    ours = [event.impl.startswith("primcache:") for event in recording.events]
    assert ours == [has_ours] * 4
    half = len(resident) // 2
    assert max(resident[half:]) - max(resident[:half]) < 24 * MIB
    # Each kernel reserves 256 KiB, so one leak for each size would be over 100 MiB.
    assert max(code[half:]) - max(code[:half]) < 32 * MIB


def attend(batch, queries, keys):
    query, key = (torch.ones(batch, 2, length, 8) for length in (queries, keys))
    primcache.scaled_dot_product_attention(query, key, key)


def convolving():
    layer = primcache.optimize(nn.Conv2d(4, 10, 3).bfloat16())
    return lambda batch, height, width: layer(torch.ones(batch, 4, height, width).bfloat16())


@pytest.mark.parametrize("rounds", [3, pytest.param(6, marks=LONG)])
@pytest.mark.parametrize("make", [lambda: attend, convolving], ids=["attention", "convolution"])
@torch.no_grad()
def test_memory_is_level_over_shapes_that_never_come_again(make, rounds):
    """What is kept of shapes is bounded by 8,192, so the first so many fill every table."""
    torch.set_num_threads(1)
    call, before, peaks = make(), primcache.stats(), []
    shapes = list(itertools.product(range(1, 2 * rounds + 1), range(3, 67), range(3, 67)))
    random.Random(0).shuffle(shapes)
    for start in range(0, len(shapes), 8192):
        samples = []
        for index, shape in enumerate(shapes[start : start + 8192]):
            call(*shape)
            if index % 256 == 255:
                samples.append((heap_bytes(), resident_bytes()))
        peaks.append(tuple(map(max, zip(*samples, strict=True))))
    counted = primcache.stats() - before
    assert (counted.calls, counted.fallbacks) == (8192 * rounds, {})
    heap, resident = (last - second for last, second in zip(peaks[-1], peaks[1], strict=True))
    assert heap < 3 * MIB
    assert resident < 8 * MIB
