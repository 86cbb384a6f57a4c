"""A model's 3x3 convolutions."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_format
from support.dense import assert_same_specials, assert_within, by_torch, poisoned_results
from support.outcomes import (
    ISAS,
    assert_ran_in_onednn,
    in_our_kernel,
    on_route,
    with_features,
)
from torch import nn

import primcache
from primcache.models.layers.convolution import convolution
from primcache.models.weights import registry

sizes = st.integers(3, 9) | st.sampled_from([14, 27])
paddings = st.integers(0, 3)


@pytest.fixture(autouse=True)
def on_any_processor():
    with with_features("AVX2"):
        yield


def by_winograd():
    return in_our_kernel("winograd")


def convolve(input, weight, bias, padding, residual=None, activation=None):
    fused = {"residual": residual, "activation": activation}
    with torch.no_grad(), by_winograd(), poisoned_results():
        return convolution(input, weight, bias, (1, padding, 1, 1), **fused)


@given(
    st.tuples(st.integers(1, 3), st.sampled_from([64, 80, 256]), sizes, sizes),
    st.sampled_from([64, 70, 128, 200, 256]),
    st.tuples(paddings, paddings),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from(ISAS),
)
def test_any_convolution_is_within_the_bound(shape, outputs, padding, options, isa):
    has_bias, has_residual, has_relu, channels_last = options
    input, weight = torch.randn(shape), torch.randn(outputs, shape[1], 3, 3)
    input = input.contiguous(memory_format=torch.channels_last) if channels_last else input
    bias = torch.randn(outputs) * has_bias
    eager = F.conv2d(input, weight, bias, padding=padding)
    residual = torch.randn_like(eager) * has_residual
    activation = "relu" if has_relu else None
    given = (bias if has_bias else None), padding, (residual if has_residual else None), activation
    with on_route(isa):
        actual = convolve(input, nn.Parameter(weight.clone()), *given)

    assert_same_format(actual, eager)
    operands = input.double(), weight.double(), bias.double()
    exact = by_torch("conv2d", *operands, padding=padding, residual=residual, activation=activation)
    largest = F.max_pool2d(F.pad(input.abs(), [padding[1]] * 2 + [padding[0]] * 2), 3, 1)
    size = F.conv2d(largest, weight.abs().sum((2, 3), keepdim=True), bias.abs()) + residual.abs()
    assert_within(actual, exact, (9 * shape[1] + 2) * 2.0**-24 * size)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("isa", ISAS)
def test_16_bits_are_rounded_once(isa, dtype):
    shapes = (2, 80, 7, 9), (70, 80, 3, 3), (70,), (2, 70, 7, 9)
    input, weight, bias, residual = (torch.randn(shape).to(dtype) for shape in shapes)
    with on_route(isa):
        actual = convolve(input, nn.Parameter(weight.clone()), bias, 1, residual, "gelu")
        wide = nn.Parameter(weight.float()), bias.float(), 1, residual.float(), "gelu"
        assert torch.equal(actual, convolve(input.float(), *wide).to(dtype))


def test_is_as_accurate_as_eager():
    input, weight = torch.randn(1, 128, 20, 20).relu(), torch.randn(128, 128, 3, 3)
    exact = F.conv2d(input.double(), weight.double(), padding=1)
    ours, eager = (
        convolve(input, nn.Parameter(weight.clone()), None, 1),
        F.conv2d(input, weight, padding=1),
    )
    assert (ours - exact).norm() < 3 * (eager - exact).norm()


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf, 3e38])
def test_special_values_reach_only_their_own_windows(special, activation):
    input, weight = torch.randn(1, 64, 9, 8), torch.randn(64, 64, 3, 3) / 100
    input[0, 5, 3:5, 4] = special  # two of 3e38 overflow in the transform, but not in eager
    actual = convolve(input, nn.Parameter(weight.clone()), None, 1, activation=activation)
    eager = by_torch("conv2d", input, weight, padding=1, activation=activation)
    assert_same_specials(actual, eager)
    torch.testing.assert_close(actual[..., :3], eager[..., :3])


def test_every_size_shares_one_packed_copy():
    layer = primcache.optimize(nn.Conv2d(64, 64, 3, padding=1))
    for side in (2, 7, 30):
        with torch.no_grad(), by_winograd():
            layer(torch.randn(1, 64, side, side))
        assert 1 <= registry.packed_bytes([layer.weight]) / layer.weight.nbytes < 1.2


@torch.no_grad()
def test_is_off_where_only_onednn_may_run():
    layer, input = primcache.optimize(nn.Conv2d(64, 64, 3, padding=1)), torch.randn(1, 64, 9, 9)
    with by_winograd():
        expected = layer(input)
    with primcache.override(route="onednn"), primcache.record() as recording:
        torch.testing.assert_close(layer(input), expected)
    assert_ran_in_onednn(*recording.events)
