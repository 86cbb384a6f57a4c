"""A model's linear layers and convolutions, by our own product."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_bits
from support.dense import (
    activations,
    assert_product,
    assert_same_specials,
    misaligned,
    poisoned_results,
    sides,
)
from support.outcomes import ISAS, assert_ran_in_onednn, in_our_kernel, on_route, with_features
from torch import nn

import primcache
from primcache.kernels import routing
from primcache.models.layers.convolution import convolution
from primcache.models.layers.linear import linear

isas = st.sampled_from(ISAS)


@pytest.fixture(autouse=True)
def our_products(monkeypatch):
    """Also below AVX2, and with AMX."""
    features = routing.features
    monkeypatch.setattr(routing, "features", lambda: features() - {"AMX"} | {"AVX2"})


def by_ours(function, *arguments, **options):
    with torch.no_grad(), in_our_kernel("product"), poisoned_results():
        return function(*arguments, **options)


@given(
    isas,
    st.tuples(sides | st.just(200), sides | st.sampled_from([385, 800]), sides | st.just(300)),
    st.tuples(*[st.booleans()] * 4),
    activations,
)
def test_any_linear(isa, sizes, options, activation):
    (rows, inner, columns), (transposed, has_bias, has_residual, is_odd) = sizes, options
    input, weight = torch.randn(rows, inner), torch.randn(columns, inner)
    stored = nn.Parameter(weight.T.contiguous() if transposed else weight.clone())
    bias = torch.randn(columns) if has_bias else None
    fused = {
        "activation": activation,
        "residual": torch.randn(rows, columns) if has_residual else None,
    }
    with on_route(isa):
        given = misaligned(input) if is_odd else input
        actual = by_ours(linear, given, stored, bias, transposed, **fused)
    assert_product(actual, "linear", input, weight, bias, length=inner, **fused)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("sizes", [(1, 900, 700), (7, 400, 130), (230, 1000, 70), (500, 70, 16)])
def test_a_rows_bits_depend_neither_on_the_threads_nor_on_other_rows(isa, sizes):
    rows, inner, columns = sizes
    input, weight = torch.randn(rows, inner), nn.Parameter(torch.randn(columns, inner))
    with on_route(isa):
        last = by_ours(linear, input[-1:], weight, None)
        for threads in (1, 2, 3, 5):
            torch.set_num_threads(threads)
            whole = by_ours(linear, input, weight, None)
            assert_same_bits(whole[-1:], last)
            assert_product(whole, "linear", input, weight.detach(), length=inner)


layouts = st.sampled_from(
    [
        torch.clone,
        misaligned,
        lambda it: it.movedim(1, -1).contiguous().movedim(-1, 1),
        lambda it: it.mT.contiguous().mT,
        lambda it: it.repeat_interleave(2, -1)[..., ::2],
        lambda it: F.pad(it, (0, 3))[..., :-3],
    ]
)


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    window, dilation = each(1, draw(st.sampled_from([1, 4, 4]))), each(1, 2)
    is_same = draw(st.booleans())
    stride, padding = (
        ((1,) * rank, "same") if is_same else (each(1, 3), each(0, 2 * draw(st.booleans())))
    )
    sizes = (
        (w - 1) * d + more
        for w, d, more in zip(window, dilation, each(1, 14 if rank < 3 else 4), strict=True)
    )
    channels, outputs = (
        draw(st.sampled_from([1, 3, 20, 70])),
        draw(st.sampled_from([32, 37, 80, 100])),
    )
    input = torch.randn(draw(st.integers(1, 2)), channels, *sizes)
    dtype = draw(st.sampled_from([torch.float32] * 3 + [torch.bfloat16, torch.float16]))
    input = draw(layouts)(input[0].to(dtype) if draw(st.integers(0, 4)) == 4 else input.to(dtype))
    return input, torch.randn(outputs, channels, *window).to(dtype), stride, padding, dilation


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(isas, convolutions(), st.none() | layouts, activations)
def test_any_convolution(isa, drawn, residual_layout, activation):
    input, weight, *geometry = drawn
    name, bias = f"conv{weight.dim() - 2}d", torch.randn(len(weight)).to(weight.dtype)
    options = dict(zip(("stride", "padding", "dilation"), geometry, strict=True))
    plain = getattr(F, name)(input, weight, **options)
    fused = {
        "activation": activation,
        "residual": residual_layout(torch.randn_like(plain)) if residual_layout else None,
    }
    with on_route(isa):
        actual = by_ours(
            convolution, input, nn.Parameter(weight.clone()), bias, (*geometry, 1), **fused
        )
    assert_product(actual, name, input, weight, bias, length=weight[0].numel(), **options, **fused)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_special_values_land_where_torch_has_them_with_no_repair(activation, special):
    input, weight = torch.randn(1, 5, 9, 9), torch.randn(32, 5, 3, 3)
    input[0, 4, 8, 3] = weight[7, 2, 0, 0] = special
    before, geometry = primcache.stats(), (2, 1, 1, 1)
    actual = by_ours(
        convolution, input, nn.Parameter(weight.clone()), None, geometry, activation=activation
    )
    exact = F.conv2d(input.double(), weight.double(), None, *geometry)
    assert_same_specials(actual, exact.relu() if activation else exact)
    assert (primcache.stats() - before).repairs == 0


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_new_size_builds_nothing(layout):
    model = nn.Sequential(nn.Conv2d(3, 32, 5, 2), nn.Conv2d(32, 24, 1, 2), nn.Linear(1, 9))
    first, second, last = primcache.optimize(model.to(memory_format=layout))

    def serve(size):
        images = torch.randn(1, 3, size, size + 7).contiguous(memory_format=layout)
        return last(second(first(images)).reshape(-1, 1))

    with torch.no_grad():
        serve(20)
        with primcache.testing.expect_warm(min_calls=120), in_our_kernel("product", 120):
            for size in range(21, 61):
                serve(size)


def test_a_resized_call_of_other_features_is_still_refused():
    weight, bias = nn.Parameter(torch.randn(20, 8)), torch.randn(20)
    by_ours(linear, torch.randn(5, 8), weight, bias, residual=torch.randn(5, 20))
    for input, biases, residual in [(9, 20, 20), (8, 21, 20), (8, 20, 21), (20, 20, 20)]:
        with torch.no_grad(), pytest.raises(RuntimeError):
            linear(
                torch.randn(6, input),
                weight,
                torch.randn(biases),
                residual=torch.randn(6, residual),
            )
    with torch.no_grad(), pytest.raises(RuntimeError):
        linear(torch.randn(6, 8), weight, bias, residual=torch.randn(7, 20))


def test_below_avx2_they_are_onednns():
    with with_features(), torch.no_grad(), primcache.record() as recording:
        linear(torch.randn(4, 8), nn.Parameter(torch.randn(8, 8)), None)
    assert_ran_in_onednn(*recording.events)
