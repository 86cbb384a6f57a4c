"""16-bit operands, and bfloat16 weights, on the default route of any processor."""

import math
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches
from support.dense import (
    activations,
    assert_product,
    assert_same_specials,
    by_torch,
    misaligned,
    poisoned_results,
    sides,
    weight_for,
)
from support.outcomes import ISAS, assert_ran_in_onednn, on_route, onednn_has_avx2
from torch import nn

import primcache
from primcache.kernels import routing

halves = st.sampled_from([torch.bfloat16, torch.float16])
isas = st.sampled_from(ISAS)


def is_onednns(dtype, name="widened"):
    """A packed matrix is ours unless there is AMX."""
    if name == "16-bit":
        return dtype == torch.bfloat16 and "AMX" in routing.features()
    return f"oneDNN's {str(dtype).removeprefix('torch.')}" in routing.features()


def assert_ours_unless_onednn_has(event, dtype, name="widened"):
    if is_onednns(dtype, name):
        assert_ran_in_onednn(event)
    else:
        assert event.impl == f"primcache:{name}", event


@contextmanager
def by_ours_unless_onednn_has(dtype, name="widened"):
    with primcache.record() as recording, poisoned_results():
        yield
    (event,) = recording.events
    assert_ours_unless_onednn_has(event, dtype, name)


@given(halves, isas, st.tuples(sides, sides, sides), st.tuples(*[st.booleans()] * 4), activations)
def test_linear(dtype, isa, sizes, options, activation):
    (rows, inner, columns), (packed, has_bias, has_residual, is_odd) = sizes, options
    input, weight = torch.randn(2, rows, inner).to(dtype), torch.randn(columns, inner).to(dtype)
    input = misaligned(input) if is_odd else input
    bias = torch.randn(columns).to(dtype) if has_bias else None
    residual = torch.randn(2, rows, columns).to(dtype) if has_residual else None
    fused = {"activation": activation, "residual": residual}
    with on_route(isa), by_ours_unless_onednn_has(dtype, "16-bit" if packed else "widened"):
        actual = primcache.linear(input, weight_for(packed, weight), bias, **fused)
    assert_product(actual, "linear", input, weight, bias, length=inner, **fused)


@given(
    halves,
    st.sampled_from(["matmul", "bmm", "addmm"]),
    st.tuples(sides, sides, sides),
    st.booleans(),
)
def test_other_products(dtype, name, sizes, transposes):
    rows, inner, columns = sizes
    stack = (3,) if name == "bmm" else ()
    first, second = torch.randn(*stack, rows, inner), torch.randn(*stack, columns, inner).mT
    first = first.mT.contiguous().mT if transposes else first
    operands = [each.to(dtype) for each in (torch.randn(columns), first, second)][name != "addmm" :]
    with by_ours_unless_onednn_has(dtype):
        actual = getattr(primcache, name)(*operands)
    assert_product(actual, name, *operands, length=inner)


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.sampled_from([(4, 3, 1), (24, 1, 1), (24, 1, 2), (6, 3, 2), (64, 3, 1)]),
    st.tuples(*[st.booleans()] * 3),
    activations,
)
def test_convolution(dtype, form, options, activation):
    (channels, window, stride), (packed, has_residual, channels_last) = form, options
    input, bias = torch.randn(2, channels, 9, 7).to(dtype), torch.randn(64).to(dtype)
    input = input.contiguous(memory_format=torch.channels_last) if channels_last else input
    weight = torch.randn(64, channels, window, window).to(dtype)
    given, stored = weight_for(packed, weight), dtype
    if dtype == torch.float32:
        given, stored = primcache.pack(weight, precision="bfloat16"), torch.float64
        weight = weight.bfloat16().float()
    geometry = {"stride": stride, "padding": window // 2}
    residual = torch.randn_like(F.conv2d(input, weight, **geometry)) if has_residual else None
    options = {**geometry, "activation": activation, "residual": residual}
    with primcache.record() as recording, poisoned_results():
        actual = primcache.conv2d(input, given, bias, **options)
    (event,) = recording.events
    if event.reason == "reference-kernel":
        assert not onednn_has_avx2(), "only below AVX2 does oneDNN lack a kernel for some of these"
        assert_matches(actual, by_torch("conv2d", input, weight, bias, **options))
        return
    assert_ours_unless_onednn_has(event, stored)
    assert_product(actual, "conv2d", input, weight, bias, length=channels * window**2, **options)
    if given is not weight and not is_onednns(stored):
        assert given.nbytes <= 2 * 64 * max(channels, 16) * window**2 * 4 / 3


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("name", ["linear", "conv1d"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_special_values_land_where_eager_has_them(dtype, name, activation, special):
    input, weight = torch.randn(3, 21, 21).to(dtype), torch.randn(19, 21, 3).to(dtype)
    weight = weight[..., 0] if name == "linear" else weight
    input[1, 4, 20] = weight[7, 20] = special
    with by_ours_unless_onednn_has(dtype, "16-bit" if name == "linear" else "widened"):
        actual = getattr(primcache, name)(input, primcache.pack(weight), activation=activation)
    exact = by_torch(name, input.double(), weight.double(), activation=activation)
    assert_same_specials(actual, exact)


def test_gradients_under_autocast():
    layer, input = nn.Linear(12, 7), torch.randn(5, 12, requires_grad=True)
    found = []
    with primcache.record() as recording:
        for function in (primcache.linear, F.linear):
            with torch.autocast("cpu"):
                result = function(input, layer.weight, layer.bias)
            found.append(torch.autograd.grad(result.sum(), (input, layer.weight)))
    torch.testing.assert_close(*found, rtol=2**-7, atol=1e-5)
    assert [bool(event.impl) for event in recording.events] == [True] * 3
