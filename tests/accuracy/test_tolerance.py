import json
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

from primcache import accuracy
from primcache.accuracy import Tolerance

LOOSE = Tolerance("*.bias.grad", multiple=1e6, reason="planted")
TIGHT = Tolerance("0.*", multiple=5, reason="planted")


def with_wrong_bias_gradient(*tolerances, factor=1.1, **options):
    candidate = with_gradient(scaled(factor), "0.bias")
    inputs = (torch.randn(8, 16),)
    return accuracy.check(perceptron(), inputs, candidate, True, tolerances=tolerances, **options)


def test_an_override_excuses_what_it_names():
    result = with_wrong_bias_gradient(LOOSE)
    assert result
    assert result.unneeded_tolerances == ()
    governed = [each.name for each in result.comparisons if each.tolerance]
    assert governed == ["0.bias.grad", "3.bias.grad", "4.bias.grad"]


def test_the_last_match_wins():
    assert with_wrong_bias_gradient(TIGHT, LOOSE).unneeded_tolerances == (TIGHT,)
    result = with_wrong_bias_gradient(LOOSE, TIGHT)
    assert broken_rules(result) == {"0.bias.grad": "rms"}
    assert result.unneeded_tolerances == (LOOSE,)


@pytest.mark.parametrize("option", ["dtype", "autocast"])
def test_an_override_holds_for_its_precision_alone(option):
    override = Tolerance("*.bias.grad", torch.bfloat16, 1e6, reason="planted")
    assert with_wrong_bias_gradient(override, **{option: torch.bfloat16})
    result = with_wrong_bias_gradient(override)
    assert broken_rules(result) == {"0.bias.grad": "rms"}
    assert result.unneeded_tolerances == ()


def test_overrides_that_change_nothing_are_reported():
    misspelt = Tolerance("*.bais.grad", multiple=8, reason="a typo")
    result = with_wrong_bias_gradient(LOOSE, misspelt, factor=1)
    assert result
    assert result.unneeded_tolerances == (LOOSE, misspelt)
    assert "Tolerance not needed: *.bais.grad (a typo)" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["unneeded_tolerances"][1]["reason"] == "a typo"


def test_an_override_can_be_stricter():
    case = perceptron(), (torch.randn(8, 16),)
    strict = [Tolerance(multiple=1, reason="must be as good as eager")]
    assert accuracy.check(*case, unchanged, tolerances=strict).unneeded_tolerances == ()
    assert accuracy.check(*case, with_output(scaled(1 + 2e-6)))
    assert not accuracy.check(*case, with_output(scaled(1 + 2e-6)), tolerances=strict)


def test_atol_excuses_noise_around_zero():
    case = Computes(torch.zeros_like), (torch.ones(4),), with_output(lambda zeros: zeros + 1e-9)
    assert not accuracy.check(*case)
    assert accuracy.check(*case, tolerances=[Tolerance(atol=1e-8, reason="noise")])


def test_cosine_and_norm_can_be_overridden():
    model = Computes(lambda x: x @ torch.eye(2))
    case = model, (torch.tensor([1.0, 0]),), with_output(lambda output: output + 0.5)
    table = [Tolerance(cosine=0.9, reason="planted")]
    assert broken_rules(accuracy.check(*case)) == {"output": "cosine"}
    assert broken_rules(accuracy.check(*case, tolerances=table)) == {"output": "norm"}
    assert accuracy.check(*case, tolerances=[Tolerance(cosine=0.9, norm=0.6, reason="planted")])


def test_a_reason_is_required():
    with pytest.raises(TypeError, match="reason"):
        Tolerance("output", multiple=8)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"reason": " "}, "have a reason, got ' '"),
        ({"name": None}, "have a name, got None"),
        ({"dtype": "bfloat16"}, "torch.bfloat16.*got 'bfloat16'"),
        ({"multiple": None}, "one of multiple, atol, cosine, norm"),
        ({"multiple": -1}, "0 or more, got -1"),
        ({"multiple": math.inf}, "finite.*got inf"),
        ({"atol": math.nan}, "finite.*got nan"),
        ({"cosine": 99}, "from 0 to 1, got 99"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Tolerance(**{"multiple": 8, "reason": "why", **fields})
