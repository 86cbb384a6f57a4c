"""What the checker runs and collects, and what it leaves alone."""

import copy
import itertools
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.faults import Computes, broken_rules, perceptron, scaled, unchanged, with_output
from torch import nn

import primcache
from primcache import accuracy

Pair = namedtuple("Pair", "left right")


@dataclass(slots=True)
class Boxed:
    content: object


class Cache:
    def __init__(self, keys):
        self.layers = [{"keys": keys}]
        self.owner = self


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("constant", torch.ones(4))

    def forward(self, x):
        self.total = self.total + x.sum(0)
        return self.norm(x.mul_(2)) + torch.rand(4) + random.random() + np.random.rand()


def names(result):
    return [comparison.name for comparison in result.comparisons]


def test_every_leaf_of_a_nested_output_is_judged_by_its_path():
    def nested(x, factor=1):
        y = x * factor
        extras = [y.sum().item(), y.numpy(), str(factor), None]
        return {"pair": Pair(y, Boxed((y, Cache(y)))), "extras": extras, "sparse": y.to_sparse()}

    case = Computes(nested), {"x": torch.rand(6)}
    assert accuracy.check(*case, unchanged)
    result = accuracy.check(*case, lambda model: lambda x: model(x, 2))
    assert list(broken_rules(result)) == [
        "output.pair.left",
        "output.pair.right.content.0",
        "output.pair.right.content.1.layers.0.keys",
        "output.extras.0",
        "output.extras.1",
        "output.extras.2",
        "output.sparse",
    ]


def test_training_judges_the_loss_and_each_gradient():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Softmax(-1))
    model[0].requires_grad_(False)
    result = accuracy.check(model, (torch.randn(3, 4, requires_grad=True),), training=True)
    assert names(result) == ["output", "loss", "1.weight.grad", "1.bias.grad", "input.0.grad"]
    assert all(each.figures["golden_rms"] > 1e-3 for each in result.comparisons)


@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: {"other": -loss, "loss": loss}])
def test_the_models_own_loss_is_the_one_differentiated(wrap):
    model = Computes(lambda x: wrap((3 * x).sum()))
    result = accuracy.check(model, (torch.ones(5, requires_grad=True),), unchanged, training=True)
    sizes = {each.name: each.figures["golden_rms"] for each in result.comparisons}
    assert (sizes["loss"], sizes["input.0.grad"]) == (15, 3)


def test_written_inputs_and_buffers_are_judged():
    case = Accumulates(), (torch.randn(8, 4),)
    result = accuracy.check(*case, unchanged, training=True)
    assert result, str(result)
    assert {"input.0", "total", "norm.running_var"} < set(names(result))
    assert "constant" not in names(result)

    def hasty(model):
        model.norm.momentum = 0.2
        return lambda x: model(x.clone())

    result = accuracy.check(*case, hasty, training=True)
    assert set(broken_rules(result)) == {"input.0", "norm.running_mean", "norm.running_var"}


def test_a_candidate_that_overwrites_its_input_fails():
    result = accuracy.check(nn.ReLU(), (torch.randn(16),), lambda model: torch.relu_)
    assert broken_rules(result) == {"input.0": "rms"}


@pytest.mark.parametrize("candidate", [primcache.optimize, with_output(scaled(2)), lambda _: 1 / 0])
def test_model_inputs_and_generators_are_left_as_they_were(candidate):
    model, x = Accumulates().eval(), torch.randn(8, 4)
    model.norm.weight.grad = torch.ones(4)
    state, original = copy.deepcopy(model.state_dict()), x.clone()
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    accuracy.check(model, (x,), candidate, training=True, dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, original)
    assert not model.training
    assert model.norm.weight.grad.tolist() == [1] * 4
    assert model.norm.bias.grad is None
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]
    assert (np.random.get_state()[1] == generators[2]).all()


def test_inputs_keep_their_strides_and_their_overlap():
    seen = []

    def look(a, b, broadcast):
        seen.append((a.stride(), broadcast.stride(), (b.data_ptr() - a.data_ptr()) // a.itemsize))
        return a.add_(1) + b

    base = torch.randn(6, 8, requires_grad=True) * 2
    inputs = base[1:, ::2], base[1:, 2:6], torch.ones(1).expand(3)
    assert accuracy.check(Computes(look), inputs, unchanged)
    assert set(seen) == {((8, 2), (0,), 2)}


def test_unregistered_tensors_follow_the_model_into_float64():
    model = Computes(None)
    model.table = torch.randn(4, 4, requires_grad=True) * 2
    model.__class__ = type("Lookup", (Computes,), {"forward": lambda self, x: x @ self.table})
    result = accuracy.check(model, (torch.randn(2, 4),), unchanged)
    assert (result.status, result.method) == ("pass", "fp64")


@pytest.mark.parametrize("noise", [nn.Dropout(0.5), Computes(lambda x: x * torch.randn_like(x))])
def test_the_float64_run_draws_eagers_random_numbers(noise):
    model = nn.Sequential(nn.Linear(8, 32), noise)
    result = accuracy.check(model, (torch.randn(8, 8),), training=True)
    assert (result.status, result.method) == ("pass", "fp64")
    assert result.comparisons[0].figures["max_eager_error"] < 1e-5


def test_a_float64_run_that_goes_another_way_is_not_used():
    model = Computes(lambda x: x + torch.rand(x.itemsize)[-1])
    result = accuracy.check(model, (torch.randn(8),), unchanged)
    assert (result.status, result.method) == ("pass", "cosine")
    assert "other random numbers" in result.method_reason


def test_two_eager_runs_that_differ_are_nondeterministic():
    counter = itertools.count()
    result = accuracy.check(Computes(lambda x: (x, x + next(counter))), (torch.ones(2),))
    assert result.status == "nondeterministic"
    assert broken_rules(result) == {"output.1": "repeatable"}
    assert "differ in 1 of 2 tensors" in str(result)


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        (nn.Linear(3, 3), {}, "the eager run raised RuntimeError"),
        (nn.ReLU(), {"candidate": lambda model: 1 / 0}, "the candidate raised ZeroDivisionError"),
        (nn.ReLU(), {"candidate": lambda model: torch.mm}, "the candidate raised TypeError"),
        (nn.ReLU(), {"candidate": lambda model: None}, "return a callable, got None"),
        (nn.ReLU(), {"training": True}, "expected a gradient"),
        (Computes(lambda x: None), {}, "nothing to compare"),
        (Computes(n for n in ()), {}, "copying the model"),
    ],
)
def test_what_cannot_run_says_why(model, options, error):
    result = accuracy.check(model, (torch.ones(2, 4),), **options)
    assert result.status == "fail_to_run"
    assert not result
    assert error in result.error
    assert error in str(result)


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        ({"model": torch.relu}, TypeError, "Module, got builtin"),
        ({"inputs": torch.ones(2)}, TypeError, "tuple or a dict of arguments, got Tensor"),
        ({"candidate": "optimize"}, TypeError, "callable, got str"),
        ({"training": "no"}, TypeError, "True or False, got str"),
        ({"tolerances": [1e-3]}, TypeError, r"Tolerance, got \[0.001\]"),
        ({"dtype": torch.int8}, ValueError, "torch.float32.*got torch.int8"),
        ({"autocast": True}, ValueError, "torch.bfloat16.*got True"),
    ],
)
def test_bad_arguments_raise(argument, error, message):
    with pytest.raises(error, match=message):
        accuracy.check(**{"model": nn.ReLU(), "inputs": (torch.ones(2),), **argument})


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_only_the_candidates_calls_are_counted_whichever_kernel_ran(route):
    def twice_and_once_in_float64(x):
        return primcache.abs(primcache.abs(x)) + 0 * primcache.abs(x.double()).float()

    case = Computes(lambda x: x.abs()), (torch.randn(64),)
    with primcache.override(route=route), primcache.record() as recording:
        result = accuracy.check(*case, lambda model: twice_and_once_in_float64)
    assert (result.onednn_calls, dict(result.fallbacks)) == (2, {"dtype": 1})
    ours = {event.impl.startswith("primcache:") for event in recording.events if event.impl}
    assert ours == {route == "fastest"}
    assert "calls in primcache: 2; fallbacks: 1 dtype" in str(result)
    assert not result.notes
    assert "primcache computed none of the calls" in str(accuracy.check(*case, unchanged))


@pytest.mark.parametrize("training", [False, True])
def test_an_optimized_model_is_still_held_against_torch(training):
    model, inputs = nn.Linear(2048, 32), (torch.rand(16, 2048),)
    with primcache.override(strict=True):
        expected = accuracy.check(model, inputs, training=training)
        result = accuracy.check(primcache.optimize(model), inputs, unchanged, training)
    assert result.comparisons == expected.comparisons
    assert result.onednn_calls == expected.onednn_calls > 0


@pytest.mark.parametrize(
    "surrounding", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_modes_do_not_reach_the_runs(surrounding):
    case = perceptron(), (torch.randn(4, 16),)
    expected = accuracy.check(*case, training=True)
    with surrounding():
        assert accuracy.check(*case, training=True) == expected


@pytest.mark.parametrize("rebuild", [copy.deepcopy, nn.Sequential, torch.fx.symbolic_trace])
def test_gradients_are_found_in_a_wrapped_or_rebuilt_model(rebuild):
    result = accuracy.check(perceptron(), (torch.randn(4, 16),), rebuild, training=True)
    assert result, str(result)
    assert "3.weight.grad" in names(result)
