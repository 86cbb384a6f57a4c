"""A model's convolutions of every kind: dense, grouped, depthwise and with few outputs."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.dense import poisoned_results
from support.outcomes import ISAS, in_our_kernel, on_route, with_features
from torch import nn

import primcache
from primcache.models.weights import registry
from primcache.ops import fusion
from primcache.ops.convolution import OPERATORS, Sides, attributes_of
from primcache.pytorch.dispatch import call

# Groups, and the channels and outputs of each.
KINDS = {
    "dense": st.tuples(
        st.just(1), st.sampled_from([1, 3, 8, 33, 70]), st.sampled_from([1, 8, 24, 70])
    ),
    "few outputs": st.tuples(st.just(1), st.sampled_from([16, 21, 64]), st.integers(1, 4)),
    "depthwise": st.tuples(st.sampled_from([2, 8, 19, 48, 300]), st.just(1), st.just(1)),
    "small groups": st.tuples(st.integers(2, 9), st.sampled_from([2, 4, 8])).map(
        lambda it: (*it, it[1])
    ),
    "spread groups": st.tuples(
        st.integers(2, 9), st.sampled_from([1, 2, 3, 11]), st.integers(1, 7)
    ),
    "groups": st.tuples(
        st.integers(2, 5), st.sampled_from([1, 3, 16]), st.sampled_from([9, 24, 80])
    ),
}
ACTIVATIONS = {
    None: lambda x: x,
    "relu6": F.relu6,
    "hardtanh(-inf, 0.5)": lambda x: x.clamp(max=0.5),
    "leaky_relu(0.1)": lambda x: F.leaky_relu(x, 0.1),
    "hardswish": F.hardswish,
}


@pytest.fixture(autouse=True)
def on_any_processor():
    with with_features("AVX2"):
        yield


def convolve(input, weight, bias, geometry, residual=None, activation=None, precision=None):
    packed = registry.current(registry.AS_STORED, (weight,), precision=precision).weight
    op, attributes = OPERATORS[weight.dim() - 3], attributes_of(*geometry)
    with torch.no_grad(), in_our_kernel("product"), poisoned_results():
        return fusion.call_fused(op, (input, packed, bias), attributes, activation, residual)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def among_other_channels(tensor):
    others = torch.full_like(tensor[:, :1], math.nan)
    return channels_last(torch.cat((others, tensor, others), 1))[:, 1:-1]


def in_float64(input, weight, stride, sides, dilation, groups):
    amounts = [amount for pair in reversed(list(zip(*sides, strict=True))) for amount in pair]
    function = getattr(F, f"conv{weight.dim() - 2}d")
    padded = F.pad(input.double(), amounts)
    return function(padded, weight.detach().double(), None, stride, 0, dilation, groups)


@st.composite
def dimensions(draw, is_last):
    """A size, a window, a stride, a dilation, and the padding before and after."""
    window = draw(st.sampled_from([3, 1, 2, 5, 7] if is_last else [3, 1, 2]))
    stride, dilation = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([1, 1, 1, 3]))
    before, after = draw(st.integers(0, 3)), draw(st.integers(0, 3))
    least = max((window - 1) * dilation + 1 - before - after, 1)
    extra = draw(st.sampled_from([0, 1, 6, 16, 130] if is_last else [0, 1, 4]))
    return least + extra, window, stride, dilation, before, after


@pytest.mark.parametrize("kind", KINDS)
@given(st.data())
def test_a_convolution_is_within_rounding_of_the_exact_one(kind, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    groups, channels, outputs = data.draw(KINDS[kind])
    rank = pick(2, 1, 2, 3)
    drawn = [data.draw(dimensions(dim == rank - 1)) for dim in range(rank)]
    sizes, window, stride, dilation, *sides = zip(*drawn, strict=True)
    dtype, precision = pick(
        *[(torch.float32, None)] * 3,
        *((torch.float32, "bfloat16"), (torch.bfloat16, None), (torch.float16, None)),
    )
    input = torch.randn(pick(1, 2), groups * channels, *sizes).to(dtype)
    input = pick(channels_last, among_other_channels, torch.clone)(input)
    weight = torch.randn(groups * outputs, channels, *window) / math.prod(window)
    weight = nn.Parameter((weight.bfloat16() if precision else weight).to(dtype))
    geometry = stride, Sides(*sides), dilation, groups
    exact, scale = (
        in_float64(input, weight, *geometry),
        in_float64(input.abs(), weight.abs(), *geometry),
    )

    terms = torch.randn(2, len(weight)).to(dtype)
    shift, factor = terms.view(2, -1, *[1] * rank)
    bias = {"none": None, "shift": terms[0], "both": terms}[form := pick("shift", "none", "both")]
    if form == "both":
        exact, scale = exact * factor, scale * factor.abs()
    if form != "none":
        exact, scale = exact + shift, scale + shift.abs()
    residual = torch.randn(exact.shape).to(dtype) if pick(False, True) else None
    if residual is not None:
        residual = pick(torch.clone, among_other_channels)(residual)
        exact, scale = exact + residual, scale + residual.abs()
    activation = pick(*ACTIVATIONS)
    exact = ACTIVATIONS[activation](exact)

    with on_route(pick(*reversed(ISAS))):
        result = convolve(input, weight, bias, geometry, residual, activation, precision)
    assert (result.shape, result.dtype) == (exact.shape, dtype)
    bound = 2e-6 * scale + torch.finfo(dtype).eps * exact.abs() + 1e-7
    assert ((result - exact).abs() <= bound).all()


LAYERS = {
    "stem": ((32, 3, 3, 3), 2, 1),
    "1x1": ((40, 24, 1, 1), 1, 1),
    "strided 1x1": ((40, 24, 1, 1), 2, 1),
    "dense": ((40, 48, 3, 3), 1, 1),
    "one output": ((1, 32, 3, 3), 1, 1),
    "depthwise": ((72, 1, 3, 3), 1, 72),
    "strided depthwise": ((72, 1, 5, 5), 2, 72),
    "groups of 4": ((32, 4, 3, 3), 1, 8),
    "depth multiplier": ((36, 1, 3, 3), 1, 12),
    "groups of 3": ((21, 3, 3, 3), 2, 7),
    "groups of 24": ((72, 24, 3, 3), 1, 3),
}


def layer_and_input(name, size=(29, 31)):
    shape, stride, groups = LAYERS[name]
    weight, bias = nn.Parameter(torch.randn(shape)), torch.randn(shape[0])
    geometry = stride, shape[-1] // 2, 1, groups
    return torch.randn(2, shape[1] * groups, *size), weight, bias, geometry


@pytest.mark.parametrize("name", LAYERS)
def test_the_bits_depend_on_neither_the_layout_nor_the_threads(name):
    input, *layer = layer_and_input(name)
    before = torch.get_num_threads()
    try:
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            for given_input in (input, channels_last(input), among_other_channels(input)):
                results.append(convolve(given_input, *layer, activation="relu6"))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_special_value_reaches_just_the_outputs_that_read_it(name, special):
    input, weight, bias, geometry = layer_and_input(name, (5, 9))
    input[0, -1, 0, 8] = input[1, 0, 2, 0] = special
    result = convolve(channels_last(input), weight, bias, geometry, activation="relu")
    expected = F.conv2d(input.double(), weight.double(), bias.double(), *geometry).relu()
    torch.testing.assert_close(result, expected.float(), equal_nan=True, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_a_new_size_packs_nothing(name):
    input, *layer = layer_and_input(name, (8, 8))
    convolve(input, *layer)
    with primcache.record() as recording:
        convolve(torch.randn(3, input.shape[1], 11, 6), *layer)
    assert [event.pack_reason for event in recording.events] == [""]


@pytest.mark.parametrize("features", [(), ("AVX2",)])
def test_a_scale_reaches_our_kernel_whatever_the_groups_and_the_processor(features):
    input, weight = torch.randn(1, 6, 5, 5), nn.Parameter(torch.randn(12, 1, 3, 3))
    shift, scale = terms = torch.randn(2, 12)
    with with_features(*features):
        result = convolve(input, weight, terms, (1, 1, 1, 6))
    expected = F.conv2d(input, weight, None, 1, 1, 1, 6) * scale[:, None, None]
    torch.testing.assert_close(result, expected + shift[:, None, None])


@pytest.mark.parametrize("has_scale", [False, True])
def test_uneven_padding_and_a_scale_hold_on_onednns_route(has_scale):
    input, weight, terms = (
        torch.randn(1, 6, 5, 7),
        nn.Parameter(torch.randn(9, 6, 3, 3)),
        torch.randn(2, 9),
    )
    bias, geometry = terms if has_scale else terms[0], (2, Sides((0, 2), (1, 0)), 1, 1)
    packed = registry.current(registry.AS_STORED, (weight,)).weight
    with on_route("onednn"), primcache.override(strict=False), torch.no_grad():
        result = call(OPERATORS[1], (input, packed, bias, None), (*attributes_of(*geometry), None))
    torch.testing.assert_close(result, convolve(input, weight, bias, geometry))


@pytest.mark.parametrize("options", [{"bias": torch.ones(2, 4)}, {"padding": "sides"}])
def test_a_public_convolution_takes_neither(options):
    with pytest.raises(RuntimeError, match=r"bias|padding"):
        primcache.conv1d(torch.ones(1, 3, 5), primcache.pack(torch.ones(4, 3, 2)), **options)
