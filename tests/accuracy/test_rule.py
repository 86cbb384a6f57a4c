"""Planted faults are caught, and honest rounding is not."""

import math

import pytest
import torch
from support.faults import (
    Computes,
    broken_rules,
    perceptron,
    scaled,
    unchanged,
    with_gradient,
    with_output,
)
from support.outcomes import with_features
from torch import nn

import primcache
from primcache import accuracy

PRECISIONS = [
    pytest.param({}, 1.0001, id="float32"),
    pytest.param({"dtype": torch.bfloat16}, 1.05, id="bfloat16"),
    pytest.param({"dtype": torch.float16}, 1.01, id="float16"),
    pytest.param({"autocast": torch.bfloat16}, 1.05, id="autocast-bfloat16"),
    pytest.param({"autocast": torch.float16}, 1.01, id="autocast-float16"),
]


def judge(eager, candidate, *inputs, **options):
    return accuracy.check(Computes(eager), inputs, lambda model: candidate, **options)


def changed_at(index, value):
    def spoil(tensor):
        tensor = tensor.clone()
        tensor.view(-1)[index] = value(tensor.view(-1)[index])
        return tensor

    return spoil


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(("options", "factor"), PRECISIONS)
def test_optimize_passes_and_a_scaled_output_does_not(options, factor, training):
    case = perceptron(dropout=0.3), (torch.randn(24, 16),)
    result = accuracy.check(*case, training=training, **options)
    assert (result.status, result.method) == ("pass", "fp64"), str(result)
    result = accuracy.check(*case, with_output(scaled(factor)), training, **options)
    assert result.status == "fail_accuracy"
    assert broken_rules(result)["output"] == "rms"


@pytest.mark.parametrize(("options", "factor"), PRECISIONS)
def test_one_wrong_gradient_is_named(options, factor):
    candidate = with_gradient(scaled(factor), "0.weight")
    result = accuracy.check(perceptron(0.3), (torch.randn(24, 16),), candidate, True, **options)
    assert broken_rules(result) == {"0.weight.grad": "rms"}


def test_one_wrong_element_in_a_million_fails_at_the_worst_element():
    spoil = changed_at(12345, lambda value: value + 1e-4)
    result = judge(torch.tanh, lambda x: spoil(x.tanh()), torch.randn(1000, 1000))
    (failure,) = result.failures
    assert failure.rule == "max"
    assert failure.figures["max_error"] == pytest.approx(1e-4, rel=0.01)
    assert failure.figures["rms_error"] < failure.figures["rms_allowed"]


@pytest.mark.parametrize(
    ("given", "returned", "rule"),
    [
        (math.nan, 0.0, "nan"),
        (1.0, math.nan, "nan"),
        (math.inf, math.nan, "nan"),
        (math.inf, 3e38, "infinity"),
        (math.inf, -math.inf, "infinity"),
        (1.0, math.inf, "infinity"),
    ],
)
def test_nan_and_infinity_must_be_where_eager_has_them(given, returned, rule):
    values = torch.tensor([0.5, given, 2.0])
    generous = [accuracy.Tolerance(multiple=1e300, atol=1e300, reason="as loose as can be")]
    spoil = changed_at(1, lambda _: returned)
    result = judge(torch.clone, spoil, values, tolerances=generous)
    assert broken_rules(result) == {"output": rule}
    assert "at [1]" in result.failures[0].message
    assert judge(torch.clone, torch.clone, values)


def test_a_shared_nan_does_not_hide_the_other_elements():
    result = judge(torch.clone, scaled(1.01), torch.tensor([math.nan, -math.inf, 1.5]))
    assert broken_rules(result) == {"output": "rms"}


def test_a_candidate_may_avoid_an_overflow_that_eager_has_midway():
    values = torch.tensor([300.0, 1.5], dtype=torch.float16)
    assert judge(lambda x: x * x / x, torch.clone, values)
    assert not judge(lambda x: x * x / x, scaled(1.1), values)


@pytest.mark.parametrize("fill", [-1e4, -1e9, None])
def test_mask_fill_values_do_not_set_the_scale(fill):
    def masked(x):
        above = torch.ones_like(x, dtype=torch.bool).triu(1)
        return x + above * torch.tensor(fill or torch.finfo(x.dtype).min, dtype=x.dtype)

    values = torch.randn(8, 8)
    assert judge(masked, masked, values)
    assert not judge(masked, lambda x: masked(x) + torch.eye(8) * 1e-3, values)


def test_a_long_sum_passes_where_eager_drifts():
    def running_sum(rows):
        return sum(rows.unbind())

    rows = torch.full((20_000, 4), 0.1)
    assert not torch.allclose(running_sum(rows), rows.sum(0), rtol=2e-5)
    assert judge(running_sum, lambda x: x.sum(0), rows)
    assert not judge(lambda x: x.sum(0), running_sum, rows)


@pytest.mark.parametrize("length", [4096, 16384])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("is_ours", [False, True])
def test_a_packed_product_of_positive_numbers_passes(is_ours, rows, length):
    model = nn.Linear(length, 64)
    nn.init.uniform_(model.weight, 0, 1)
    with with_features(*["AVX2"] * is_ours), primcache.record() as recording:
        result = accuracy.check(model, (torch.rand(rows, length),))
    assert result, str(result)
    assert {event.impl == "primcache:product" for event in recording.events} == {is_ours}
    assert result.onednn_calls == 1


def test_a_rounding_passes_where_eager_is_exact():
    values = torch.arange(100.0)
    result = judge(torch.clone, lambda x: x * 0.1 * 10, values)
    figures = result.comparisons[0].figures
    assert result
    assert figures["max_error"] > figures["max_eager_error"] == 0


def test_a_lucky_eager_does_not_fail_one_number():
    """Both sums cancel to a thousandth of their terms, so either may be far the closer by luck."""

    def in_order(terms):
        return sum(terms.unbind())

    for _ in range(20):
        terms = torch.randn(64)
        terms[-1] -= terms.sum() - 1e-3
        assert judge(in_order, lambda x: in_order(x.flip(0)), terms)


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_the_rule_does_not_depend_on_scale(size):
    values = torch.randn(64) * size
    assert judge(scaled(3), lambda x: x + x + x, values)
    assert not judge(scaled(3), scaled(3.001), values)


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (lambda x: (x[None], x.argmax()), {"output.0": "shape"}),
        (lambda x: (x.double(), x.argmax()), {"output.0": "dtype"}),
        (lambda x: (x, x.argmin()), {"output.1": "equal"}),
        (lambda x: (x,), {"output.1": "missing"}),
        (lambda x: (x, x.argmax(), x), {"output.2": "unexpected"}),
    ],
)
def test_form_and_integers_must_match(candidate, expected):
    assert broken_rules(judge(lambda x: (x, x.argmax()), candidate, torch.randn(5))) == expected


def test_a_lost_gradient_is_missing():
    def frozen_bias(model):
        model[3].bias.requires_grad_(False)
        return model

    result = accuracy.check(perceptron(), (torch.randn(4, 16),), frozen_bias, training=True)
    assert broken_rules(result) == {"3.bias.grad": "missing"}


def test_complex_outputs_are_judged_in_both_parts():
    values = torch.randn(32)
    assert judge(torch.fft.fft, torch.fft.fft, values)
    assert not judge(torch.fft.fft, lambda x: torch.fft.fft(x).conj(), values)


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (scaled(1.001), None),
        (scaled(2), "norm"),
        (scaled(-1), "cosine"),
        (scaled(0), "cosine"),
        (lambda output: output.flip(0), "cosine"),
        (changed_at(0, lambda _: math.nan), "nan"),
    ],
)
def test_without_float64_cosine_and_norm_decide(spoil, rule):
    model = nn.Sequential(Computes(torch.Tensor.float), perceptron())
    result = accuracy.check(model, (torch.randn(8, 16),), with_output(spoil))
    assert result.method == "cosine"
    assert "dtype" in result.method_reason
    assert result.method_reason in str(result)
    assert broken_rules(result) == ({"output": rule} if rule else {})


def test_a_pass_that_zeros_would_share_is_pointed_out():
    def rounding_error(x):
        return (x + 1000) - 1000 - x

    result = accuracy.check(Computes(rounding_error), (torch.randn(64),), unchanged)
    assert result
    assert "zeros would also pass for 1 of 1 tensors" in str(result)
