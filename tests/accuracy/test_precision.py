"""The checker at a lower precision."""

import json

import pytest
import torch
from click.testing import CliRunner
from support import small_models
from support.faults import broken_rules, perceptron, with_output
from torch import nn

import primcache
from primcache import accuracy
from primcache.cli import main


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 10)

    def forward(self, input):
        return {"logits": self.head(input) * 4}


class Lopsided(nn.Module):
    """Nearly all of the result comes through one of its layers."""

    def __init__(self):
        super().__init__()
        self.minor, self.major, self.unused = (nn.Linear(64, 32) for _ in range(3))

    def forward(self, input):
        return self.minor(input) / 10 + self.major(input)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_passes_by_its_own_measures_what_float32s_rule_refuses(precision):
    model, inputs = perceptron(), (torch.randn(8, 16),)
    result = accuracy.check(model, inputs, precision=precision)
    assert (result.status, result.precision, result.method) == ("pass", precision, "cosine")
    assert 0.999 < result.comparisons[0].figures["cosine"] < 1 - 1e-8
    assert f"by the measures for {precision}" in str(result)
    assert not accuracy.check(model, inputs, lambda it: primcache.optimize(it, precision=precision))


def test_names_the_layer_that_loses_most_and_excluding_it_helps():
    model, inputs = Lopsided(), (torch.randn(40, 64),)
    result = accuracy.check(model, inputs, precision="int8")
    first, second = result.costliest_layers
    assert (first.name, second.name) == ("major", "minor")
    assert first.share > 0.9
    assert "major (" in str(result)
    assert type(model.major) is nn.Linear

    def without_it(copy):
        return primcache.optimize(copy, precision="int8", exclude=[first.name])

    better = accuracy.check(model, inputs, without_it, precision="int8")
    before, after = (1 - each.comparisons[0].figures["cosine"] for each in (result, better))
    assert after < before / 10


@pytest.mark.parametrize(
    ("spoil", "rule"),
    [
        (lambda logits: logits + 50, None),
        (lambda logits: logits * 2, "kl"),
        (lambda logits: logits * torch.nan, "nan"),
    ],
)
def test_logits_are_judged_as_distributions(spoil, rule):
    candidate = with_output(spoil, "head")
    result = accuracy.check(Classifier(), (torch.randn(50, 16),), candidate, precision="int8")
    assert broken_rules(result) == ({"output.logits": rule} if rule else {})


def test_a_changed_first_choice_fails_unless_an_override_allows_it():
    arguments = Classifier(), (torch.randn(50, 16),), with_output(lambda it: it.roll(1, -1), "head")
    loose = {"kl": 100.0, "reason": "a test"}
    result = accuracy.check(*arguments, tolerances=[accuracy.Tolerance(**loose)], precision="int8")
    assert broken_rules(result) == {"output.logits": "top1"}
    assert "top-1" in str(result)
    anything = accuracy.Tolerance(top1=0.0, **loose)
    assert accuracy.check(*arguments, tolerances=[anything], precision="int8")


@pytest.mark.parametrize(
    "options", [{"precision": "int4"}, {"precision": "int8", "training": True}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match="precision"):
        accuracy.check(perceptron(), (torch.randn(8, 16),), **options)


@pytest.mark.parametrize("candidate", ["optimize", "compile"])
def test_the_command(candidate, tmp_path):
    small_models.gpt2().save_pretrained(tmp_path)
    arguments = ["--precision", "int8", "--candidate", candidate, "--format", "json"]
    finished = CliRunner().invoke(main, ["check", f"hf:{tmp_path}", *arguments])
    assert finished.exit_code == 0, finished.output
    result = json.loads(finished.stdout)
    (logits,) = (each for each in result["comparisons"] if each["name"] == "output.logits")
    assert 1e-9 < logits["figures"]["kl_divergence"] < 0.01
    assert len(result["costliest_layers"]) == 5
