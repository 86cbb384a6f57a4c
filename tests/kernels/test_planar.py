"""A model's 1x1 convolutions of channels-first images."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.dense import (
    assert_product,
    assert_same_specials,
    by_torch,
    misaligned,
    poisoned_results,
    sides,
)
from support.outcomes import assert_ran_in_onednn, in_onednn, in_our_kernel
from torch import nn

import primcache
from primcache.models import registry
from primcache.models.layers.convolution import convolution


def convolve(input, weight, stride=1):
    with torch.no_grad(), in_onednn(), poisoned_results():
        return convolution(input, weight, None, (stride, 0, 1, 1))


@given(
    st.sampled_from([(), (1,), (3,)]),
    st.tuples(sides, sides | st.just(2050)),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.integers(1, 2),
    st.booleans(),
)
def test_any_convolution_is_within_the_bound(batch, channels, sizes, stride, untidy):
    input = torch.randn(*batch, channels[1], *sizes)
    weight = torch.randn(*channels, *[1] * len(sizes))
    if untidy:
        input, weight = misaligned(input), misaligned(weight)
    result = convolve(input, nn.Parameter(weight), stride)
    assert_product(result, f"conv{len(sizes)}d", input, weight, length=channels[1], stride=stride)


@pytest.mark.parametrize("side", [2, 7])
@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
def test_special_values_reach_only_their_own_outputs(operand, special, side):
    input, weight = operands = torch.randn(2, 19, side, side), torch.randn(21, 19, 1, 1)
    operands[operand][-1, -1, -1, -1] = special
    expected = by_torch("conv2d", input.double(), weight.double())
    assert_same_specials(convolve(input, nn.Parameter(weight)), expected)


def test_a_weight_with_gaps():
    input, weight = torch.randn(2, 19, 7, 7), torch.randn(21, 38, 1, 1)[:, ::2]
    assert_product(convolve(input, nn.Parameter(weight)), "conv2d", input, weight, length=19)


@torch.no_grad()
def test_the_default_route_leaves_only_channels_last_images_to_our_product(monkeypatch):
    monkeypatch.setattr("primcache.kernels.processor.multiplies_models", lambda: True)
    layer, input = primcache.optimize(nn.Conv2d(19, 21, 1, bias=False)), torch.randn(2, 19, 7, 7)
    with primcache.record() as recording:
        assert_product(layer(input), "conv2d", input, layer.weight, length=19)
    assert_ran_in_onednn(*recording.events)
    with in_our_kernel("product"):
        layer(input.contiguous(memory_format=torch.channels_last))


def test_one_plain_copy_serves_every_size_and_gives_way_to_channels_last():
    layer = primcache.optimize(nn.Conv2d(19, 21, 1, bias=False))

    def packed_bytes_after(input):
        with torch.no_grad(), in_onednn():
            assert_product(layer(input), "conv2d", input, layer.weight, length=19)
        return registry.packed_bytes([layer.weight])

    for batch, side in [(1, 2), (3, 3), (1, 30), (2, 7)]:
        input = torch.randn(batch, 19, side, side)
        assert packed_bytes_after(input) == layer.weight.nbytes
    packed_bytes_after(input.contiguous(memory_format=torch.channels_last))
    assert packed_bytes_after(input) == layer.weight.nbytes
