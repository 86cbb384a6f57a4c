"""A model's large linear layers on one row."""

import math
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches, assert_same_bits, in_float64
from support.dense import (
    ACTIVATIONS,
    SPECIALS,
    activations,
    assert_product,
    assert_same_specials,
    by_torch,
    misaligned,
    poisoned_results,
)
from support.outcomes import STREAM, can_stream, in_onednn, streamed
from torch import nn

import primcache
from primcache.models.layers import linear as layer

pytestmark = pytest.mark.usefixtures("few_threads", "onednn_products")

WIDEST_BLOCK = 64


def linear(input, weight, bias=None, **options):
    with torch.no_grad(), streamed(), poisoned_results():
        return layer.linear(input, weight, bias, **options)


@contextmanager
def a_block_for_each_thread(columns):
    """Streaming needs one, and the blocks' width depends on the processor."""
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, math.ceil(columns / WIDEST_BLOCK)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@given(
    st.sampled_from(
        [(1, 2**18), (3, 90001), (64, 4096), (509, 517), (770, 1023), (1031, 256), (4099, 100)]
    ),
    st.sampled_from([(), (1,), (1, 1)]),
    activations,
    st.tuples(*[st.booleans()] * 4),
)
def test_any_product_is_within_the_bound(sizes, leading, activation, options):
    (inner, columns), (has_bias, has_residual, transposed, untidy) = sizes, options
    input, weight = torch.randn(*leading, 2 * inner)[..., ::2], torch.randn(columns, inner)
    bias, residual = torch.randn(columns), torch.randn(*leading, columns)
    if untidy:
        weight, bias, residual = map(misaligned, (weight, bias, residual))
    else:
        input = input.contiguous()
    bias = bias if has_bias else None
    fused = {"activation": activation, "residual": residual if has_residual else None}
    stored = nn.Parameter(weight.T.contiguous() if transposed else weight)
    with a_block_for_each_thread(columns):
        result = linear(input, stored, bias, transposed=transposed, **fused)
    assert_product(result, "linear", input, weight, bias, length=inner, **fused)


@pytest.mark.parametrize("inner", [512, 513, 514, 515])
def test_every_term_counts_once(inner):
    input, weight = torch.randint(1, 9, (1, inner)), torch.randint(1, 9, (601, inner))
    result = linear(input.float(), nn.Parameter(weight.float()))
    assert torch.equal(result, (input @ weight.T).float())


@pytest.mark.skipif(not can_stream(), reason="nothing is streamed below AVX2")
@pytest.mark.parametrize(("columns", "threads"), [(20, 1), (40, 1), (50, 1), (192, 2), (768, 4)])
def test_a_long_sum_costs_a_few_roundings_in_blocks_of_any_width(columns, threads):
    torch.set_num_threads(threads)
    input, weight = torch.rand(1, 16384), torch.rand(columns, 16384)
    exact = input.double() @ weight.double().T
    result = linear(input, nn.Parameter(weight))
    assert (result - exact).norm() < 4 * 2.0**-24 * exact.norm()


@pytest.mark.parametrize("columns", [517, 8200], ids=["serial activation", "parallel activation"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_special_values_survive_the_activation(activation, columns):
    inner = 2**19 // columns
    input, weight = torch.randn(1, inner), nn.Parameter(torch.randn(columns, inner) / inner)
    for special in SPECIALS:
        for column in (3, -1):
            bias = torch.zeros(columns)
            bias[column] = special
            operands = input, weight.detach(), bias
            eager = by_torch("linear", *operands, activation=activation)
            exact = by_torch("linear", *map(in_float64, operands), activation=activation)
            assert_matches(linear(input, weight, bias, activation=activation), eager, exact)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
def test_special_operands_reach_only_their_own_columns(operand, special):
    input, weight = operands = torch.randn(1, 515), torch.randn(517, 515)
    weight[::3, -1] = 0
    operands[operand][-1, -1] = special
    expected = by_torch("linear", input, weight, activation="relu")
    assert_same_specials(linear(input, nn.Parameter(weight), activation="relu"), expected)


def test_a_bypassed_call_gives_the_bits_of_a_cached_one():
    input, weight = torch.randn(1, 600), nn.Parameter(torch.randn(600, 600))
    with primcache.override(bypass_dynamic="always"):
        bypassed = linear(input, weight)
    assert_same_bits(linear(input, weight), bypassed)


@pytest.mark.parametrize(("rows", "columns", "threads"), [(2, 512, 2), (1, 511, 2), (1, 512, 40)])
def test_more_rows_a_smaller_weight_or_many_threads_run_in_onednn(rows, columns, threads):
    torch.set_num_threads(threads)
    layer, input = primcache.optimize(nn.Linear(512, columns)), torch.randn(rows, 512)
    with torch.no_grad(), primcache.record() as recording:
        assert_product(layer(input), "linear", input, layer.weight, layer.bias, length=512)
    assert recording.events[0].impl not in ("", STREAM)


def test_a_miss_after_a_change_of_route_says_so():
    layer, input = primcache.optimize(nn.Linear(512, 512)), torch.randn(1, 512)
    with torch.no_grad():
        with in_onednn(2):
            layer(input)
            layer(torch.randn(2, 512))
        with streamed() as recording:
            layer(input)
    (event,) = recording.events
    miss = "miss", "route in effect: onednn -> fastest"
    assert (event.outcome, event.detail) == (miss if event.impl == STREAM else ("hit", ""))


def test_the_public_linear_runs_in_onednn_and_explains_its_miss():
    layer, input = primcache.optimize(nn.Linear(512, 512, bias=False)), torch.randn(1, 512)
    with torch.no_grad(), streamed() as recording:
        layer(input)
        primcache.linear(input, primcache.pack(layer.weight))
    models, public = recording.events
    assert public.impl != STREAM
    assert public.detail == ("weight: a model's -> pack's" if models.impl == STREAM else "")
