import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches, assert_same_format
from support.images import RANKS, check, each, images
from support.outcomes import in_our_kernel
from support.pointwise import EVERY_ROUTE

import primcache

routes = pytest.mark.parametrize("route", EVERY_ROUTE)


@st.composite
def windows(draw, rank):
    window = *draw(each(rank - 1, 1, 3)), draw(st.sampled_from([1, 2, 2, 3, 3, 5, 9, 17]))
    padding = tuple(draw(st.integers(0, size // 2)) for size in window)
    return window, draw(st.none() | each(rank, 1, 4)), padding


@routes
@given(RANKS, st.booleans(), st.data())
def test_any_maximum(route, rank, ceil_mode, data):
    input, geometry = data.draw(images(rank, may_lack_batch=True)), data.draw(windows(rank))
    dilation = data.draw(st.just(1) | each(rank, 1, 3))
    arguments = input - 3, *geometry, dilation, ceil_mode
    refuses = dilation != 1 or ceil_mode
    check(f"max_pool{rank}d", "resample", route, *arguments, atol=0, onednn_may_refuse=refuses)


@routes
@given(RANKS, st.booleans(), st.booleans(), st.sampled_from([None, None, 3, -2]), st.data())
def test_any_average(route, rank, ceil_mode, counts_padding, divisor, data):
    input, geometry = data.draw(images(rank, may_lack_batch=True)), data.draw(windows(rank))
    arguments = input, *geometry, ceil_mode, counts_padding, *[divisor] * (rank > 1)
    refuses = bool(divisor) or ceil_mode
    check(f"avg_pool{rank}d", "resample", route, *arguments, onednn_may_refuse=refuses)


@routes
@given(RANKS, st.data())
def test_any_adaptive_average(route, rank, data):
    input = data.draw(images(rank, may_lack_batch=True))
    sizes = data.draw(st.just(1) | each(rank, 1, 12))
    check(
        f"adaptive_avg_pool{rank}d", "resample", route, input, sizes, onednn_may_refuse=sizes != 1
    )


@routes
@pytest.mark.parametrize("is_last", [False, True])
def test_lines_and_channels_of_several_pieces(route, is_last):
    for shape in (1, 5, 3, 2100), (1, 300, 3, 90):
        input = torch.randn(shape) + 1
        input = input.to(memory_format=torch.channels_last) if is_last else input
        check("max_pool2d", "resample", route, input, 3, 2, 1, atol=0)
        check("avg_pool2d", "resample", route, input, (2, 80), (1, 3))
        check("adaptive_avg_pool2d", "resample", route, input, 1)
        check("adaptive_avg_pool2d", "resample", route, input, (None, 701), onednn_may_refuse=True)


def test_a_window_that_covers_only_padding_is_minus_infinity():
    check("max_pool2d", "resample", "fastest", torch.ones(1, 9, 1, 1), 2, 1, 1, 2, atol=0)


def test_a_long_average_keeps_its_accuracy():
    input = torch.full((1, 2, 2**20), 0.1)
    with in_our_kernel("resample"):
        result = primcache.adaptive_avg_pool1d(input, 1)
    torch.testing.assert_close(result, input[..., :1])


def test_indices_come_from_torch():
    input = torch.randn(2, 3, 8)
    with primcache.record() as recording:
        found = primcache.max_pool1d(input.numpy(), 2, return_indices=True)
    for actual, expected in zip(found, F.max_pool1d(input, 2, return_indices=True), strict=True):
        np.testing.assert_array_equal(actual, expected.numpy(), strict=True)
    assert [it.outcome for it in recording.events] == ["fallback"]


def test_a_differentiated_maximum_keeps_its_channels_last_as_in_eager():
    input = torch.randn(2, 8, 3, requires_grad=True).mT
    with in_our_kernel("resample"):
        assert_matches(primcache.max_pool1d(input, 2), F.max_pool1d(input, 2))


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize("rank", [2, 3])
def test_autocast_widens_volumes(name, rank):
    input, name = torch.randn(1, 2, *[4] * rank).bfloat16(), f"{name}{rank}d"
    with torch.autocast("cpu"), in_our_kernel("resample"):
        assert_same_format(getattr(primcache, name)(input, 2), getattr(F, name)(input, 2))


def test_autocast_leaves_a_volume_whose_indices_are_asked_for():
    input = torch.randn(1, 2, 4, 4, 4).bfloat16()
    with torch.autocast("cpu"):
        actual, expected = (it.max_pool3d(input, 2, return_indices=True) for it in (primcache, F))
    torch.testing.assert_close(actual, expected)


def test_sizes_miss_and_then_bypass_while_a_repeated_one_hits():
    with primcache.record() as recording:
        for length in (8, 8, *range(9, 200)):
            primcache.max_pool1d(torch.full((1, 2, length), math.pi), 2)
    first, second, third, *_, last = recording.events
    assert [it.outcome for it in (first, second, third, last)] == ["miss", "hit", "miss", "bypass"]
    assert (third.reason, last.reason) == ("shape", "dynamic")
