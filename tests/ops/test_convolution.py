import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import dense
from support.comparison import assert_matches, assert_same_format
from support.dense import assert_product, by_torch, poisoned_results, weight_for
from support.outcomes import in_onednn
from support.processes import run_python

import primcache
from primcache.testing.strategies import broadcastable_to, tensors

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

channels = st.integers(1, 4) | st.sampled_from([8, 16, 17])


@st.composite
def convolutions(draw, rank):
    """The operands and options of a valid call."""

    def each(values):
        return draw(st.tuples(*[values] * rank))

    dtype = draw(dense.dtypes)
    groups, inputs, outputs = draw(
        st.tuples(st.integers(1, 3), channels, channels)
        | st.tuples(channels, st.just(1), st.integers(1, 2))
    )
    window, dilation = each(st.integers(1, 6 - rank)), each(st.integers(1, 3))
    padding = draw(st.sampled_from(["valid", "same", *[each(st.integers(0, 4))] * 3]))
    stride = (1,) * rank if padding == "same" else each(st.integers(1, 3))
    reaches = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    pads = {"valid": (0,) * rank, "same": reaches}.get(padding, padding)
    sizes = [
        max(reach - 2 * pad, 1) + draw(st.integers(0, 24 // rank**2))
        for reach, pad in zip(reaches, pads, strict=True)
    ]
    batch = draw(st.sampled_from([(1,), (2,), ()]))
    operands = [
        draw(tensors((*batch, groups * inputs, *sizes), dtype)),
        draw(tensors((groups * outputs, inputs, *window), dtype)),
        draw(st.none() | tensors((groups * outputs,), dtype)),
    ]
    return operands, {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
@given(st.data(), dense.activations)
def test_any_convolution(rank, packed, data, activation):
    name = f"conv{rank}d"
    (input, weight, bias), options = data.draw(convolutions(rank))
    given = weight_for(packed, weight)
    weight = given.unpack() if packed else weight
    reads = by_torch(name, input.double() * 0 + 1, weight.double() * 0 + 1, **options)
    shape = tuple(reads.shape)
    residual = st.none() | tensors(st.just(shape) | broadcastable_to(shape), input.dtype)
    options |= {"activation": activation, "residual": data.draw(residual)}
    with primcache.record() as recording, poisoned_results():
        result = getattr(primcache, name)(input, given, bias, **options)
    (event,) = recording.events
    if event.outcome == "fallback":  # older processors lack kernels for some shapes
        assert event.reason == "reference-kernel"
        assert_matches(result, by_torch(name, input, weight, bias, **options))
    else:
        assert "ref" not in event.impl
        # Where every window lies in the padding, eager can crash, so only float64 has a say.
        options |= {"length": weight[0].numel(), "check_format": bool(reads.any())}
        assert_product(result, name, input, weight, bias, **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("weight_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("input_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("weight_shape", "options"),
    [
        ((32, 32, 3, 3), {"padding": 1}),
        ((32, 32, 7, 7), {"padding": 3, "stride": 2}),
        ((64, 32, 1, 1), {"stride": 2}),
        ((32, 1, 3, 3), {"padding": 1, "groups": 32}),
        ((32, 16, 3, 3), {"groups": 2}),
        ((32, 32, 3, 3), {"padding": "same", "dilation": 2}),
    ],
)
def test_common_layers_run_in_onednn(weight_shape, options, input_format, weight_format, packed):
    input = torch.randn(2, 32, 14, 14).contiguous(memory_format=input_format)
    weight = torch.randn(weight_shape).contiguous(memory_format=weight_format)
    with in_onednn(), poisoned_results():
        result = primcache.conv2d(input, weight_for(packed, weight), **options)
    assert_product(result, "conv2d", input, weight, length=weight[0].numel(), **options)


@pytest.mark.parametrize(
    "input",
    [
        torch.ones(3, 5, 1).mT,
        torch.ones(2, 1, 8).mT,
        torch.ones(2, 1, 1, 8).permute(0, 3, 1, 2),
        torch.ones(2, 5, 5, 1).permute(0, 3, 1, 2),
    ],
    ids=lambda input: f"{tuple(input.shape)}{input.stride()}",
)
def test_an_ambiguous_memory_format_is_read_as_eager_reads_it(input):
    name, weight = (
        f"conv{input.dim() - 2}d",
        torch.ones(8, input.shape[1], *[2] * input[0, 0].dim()),
    )
    result = getattr(primcache, name)(input, weight, padding=2)
    assert_same_format(result, by_torch(name, input, weight, padding=2))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", dense.DTYPES, ids=str)
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("holder", [0, 1])
def test_infinity_lands_where_it_does_in_eager(holder, window, dtype, packed):
    input, weight = operands = [
        torch.ones(shape, dtype=dtype) for shape in [(1, 3, 6, 6), (17, 3, window, window)]
    ]
    operands[holder][0, -1, 0, 0] = math.inf
    with in_onednn():
        result = primcache.conv2d(input, weight_for(packed, weight), padding=window // 2)
    dense.assert_same_specials(result, by_torch("conv2d", input, weight, padding=window // 2))


@pytest.mark.parametrize("packed", [False, True])
def test_misaligned_operands(packed):
    operands = torch.randn(1, 8, 6, 6), torch.randn(16, 8, 3, 3), torch.randn(16)
    input, weight, bias = map(dense.misaligned, operands)
    with in_onednn():
        result = primcache.conv2d(input, weight_for(packed, weight), bias, padding=1)
    assert_product(result, "conv2d", *operands, length=72, padding=1)


@pytest.mark.parametrize(
    "options",
    [
        *({"stride": value} for value in (0, -1, (1, 1, 1), 1.0, (), None)),
        *({"padding": value} for value in (-1, "full", (1, 1, 1), True)),
        *({"dilation": value} for value in (-1, 9)),
        *({"groups": value} for value in (0, 2, 1.0)),
        {"padding": "same", "stride": 2},
        {"bias": torch.ones(3)},
        {"bias": torch.ones(4, dtype=torch.float64)},
        {"bias": 1.0},
    ],
    ids=str,
)
def test_an_invalid_call_raises_what_torch_raises(options):
    operands = torch.ones(1, 2, 5, 5), torch.ones(4, 2, 3, 3)
    primcache.conv2d(*operands)
    with pytest.raises((RuntimeError, TypeError)) as expected:
        by_torch("conv2d", *operands, **options)
    with pytest.raises(expected.type):
        primcache.conv2d(*operands, **options)


def test_an_empty_batch_falls_back():
    with primcache.record() as recording:
        assert primcache.conv2d(torch.ones(0, 2, 5, 5), torch.ones(4, 2, 3, 3)).shape == (
            0,
            4,
            3,
            3,
        )
    assert recording.events[0].reason == "empty"


def test_a_plan_outlives_its_thread_and_runs_on_two_at_once():
    weight, inputs = torch.randn(32, 16, 3, 3), torch.randn(2, 1, 16, 20, 20)
    together = threading.Barrier(2)

    def repeat(input):
        together.wait()
        return [primcache.conv2d(input, weight) for _ in range(30)]

    with in_onednn(61) as recording:
        with ThreadPoolExecutor(1) as builder:
            builder.submit(primcache.conv2d, inputs[0], weight).result()
        with ThreadPoolExecutor(2) as users:
            results = list(users.map(repeat, inputs))
    assert [event.outcome for event in recording.events] == ["miss"] + ["hit"] * 60
    for input, (first, *others) in zip(inputs, results, strict=True):
        assert_product(first, "conv2d", input, weight, length=144)
        assert all(torch.equal(first, other) for other in others)


def test_memory_levels_off_while_widths_keep_changing():
    program = """
        import resource, torch, primcache

        primcache.configure(onednn_capacity=32, route="onednn", strict=True)
        weight = torch.randn(32, 16, 3, 3)
        for start in (431, 231):
            for width in range(start, start - 200, -1):
                primcache.conv2d(torch.ones(1, 16, 32, width), weight)
            with open("/proc/self/statm") as pages:
                print(int(pages.read().split()[1]) * resource.getpagesize())
        assert primcache.stats().entries <= 32
    """
    halfway, at_the_end = map(int, run_python(program).stdout.split())
    assert at_the_end - halfway < 8 * 2**20
