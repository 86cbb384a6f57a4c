"""A model is judged as it will be served."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import primcache
from primcache import accuracy
from primcache.accuracy import Tolerance
from primcache.accuracy._embeddings import Embeddings

TEXT = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)), (torch.randn(16, 64),)


def transformer(architecture="BertModel"):
    cls = getattr(transformers, architecture)
    model = cls(cls.config_class(**TEXT, intermediate_size=32))
    # As long as the model is wide, so that a pooled output has the mask's shape.
    mask = (torch.arange(32) < torch.randint(4, 32, (8, 1))).long()
    return model, {"input_ids": torch.randint(50, (8, 32)), "attention_mask": mask}


def error_of(result):
    return result.comparisons[0].figures["max_error"]


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int8"},
        {"precision": "bfloat16", "exclude": ("2",)},
        {"freeze": True},
        {"exclude": ("0",)},
    ],
)
def test_an_optimised_model_is_judged_with_its_own_options(options):
    model, inputs = mlp()
    served = primcache.optimize(copy.deepcopy(model), **options)
    result = accuracy.check(served, inputs)
    assert result.to_dict() == accuracy.check(model, inputs, **options).to_dict()
    assert (result.status, result.options) == ("pass", options)
    assert result.precision == options.get("precision")
    if result.precision:
        with torch.no_grad():
            error = (served(*inputs) - model(*inputs)).abs().max().item()
        assert error_of(result) == pytest.approx(error) != pytest.approx(0, abs=1e-5)
    assert ("frozen" in primcache.explain(served)) == ("freeze" in options)


def test_a_given_option_replaces_the_models_own():
    model, inputs = mlp()
    primcache.optimize(model, precision="int8", exclude=["2"])
    result = accuracy.check(model, inputs, precision="bfloat16", freeze=np.True_)
    assert result.options == {"precision": "bfloat16", "exclude": ("2",), "freeze": True}
    assert [layer.name for layer in result.costliest_layers] == ["0"]


def test_a_part_keeps_its_own_precision():
    model, inputs = mlp()
    expected = accuracy.check(model, inputs, precision="int8", exclude="2")
    primcache.optimize(primcache.optimize(model)[0], precision="int8")
    assert error_of(accuracy.check(model, inputs)) == pytest.approx(error_of(expected), rel=1e-3)


def test_a_candidate_receives_the_optimised_copy():
    seen = []
    accuracy.check(*mlp(), lambda it: seen.append(primcache.explain(it)) or it, freeze=True)
    assert "frozen" in seen[0]


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_model_without_exact_weights_is_refused(precision):
    model, inputs = mlp()
    assert accuracy.check(model, inputs, precision=precision, freeze=True)
    with pytest.raises(ValueError, match=f"frozen at {precision}"):
        accuracy.check(primcache.optimize(model, precision=precision, freeze=True), inputs)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"frozen": True}, TypeError, "an option among exclude, precision, freeze"),
        ({"freeze": "yes"}, TypeError, "freeze must be True or False"),
        ({"exclude": ["typo"]}, ValueError, "'typo'"),
        ({"freeze": True, "training": True}, ValueError, "no freezing in training"),
    ],
)
def test_bad_options_raise(options, error, message):
    with pytest.raises(error, match=message):
        accuracy.check(*mlp(), **options)


@pytest.mark.parametrize(
    "architecture", ["BertModel", "BertForQuestionAnswering", "LlamaModel", "LlamaForCausalLM"]
)
def test_padding_is_left_out_only_where_it_is_skipped(architecture):
    model, inputs = transformer(architecture)
    result = accuracy.check(model, inputs, skip_padding=True)
    assert result, str(result)
    assert result.onednn_calls
    assert (result.embeddings is not None) == (architecture == "BertModel")
    assert not accuracy.check(model, inputs, lambda it: primcache.optimize(it, skip_padding=True))


@pytest.mark.parametrize(
    ("name", "place"), [("last_hidden_state", (7, 3, 0)), ("pooler_output", (slice(None), 31))]
)
def test_a_fault_outside_the_padding_still_fails(name, place):
    def faulty(model):
        def call(*arguments):
            output = model(*arguments)
            output[name][place] += 0.01
            return output

        return call

    model, inputs = transformer()
    result = accuracy.check(model, tuple(inputs.values()), faulty, skip_padding=True)
    assert [each.name for each in result.failures] == [f"output.{name}"]


def on_a_circle(*angles):
    angles = torch.tensor(angles, dtype=torch.float64)
    return torch.stack([angles.cos(), angles.sin()], 1)


def test_the_figures_of_embeddings_are_those_worked_out_by_hand():
    # The middle text changes sides, and so loses its one neighbour. The outer two keep theirs.
    verdict = Embeddings(
        on_a_circle(0, 0.2, 0.3), 5 * on_a_circle(0, 0.1, 0.3), torch.float32
    ).judge()
    expected = {"texts": 3, "cosine": np.cos(0.1), "neighbours": 1, "neighbours_kept": 2 / 3}
    assert (verdict.rule, verdict.figures) == ("neighbours", pytest.approx(expected))


def test_equal_texts_are_the_same_neighbour():
    ours, theirs = on_a_circle(0, 1e-6, 2e-6, 1), on_a_circle(2e-6, 0, 1e-6, 1)
    assert Embeddings(ours, theirs, torch.float32).judge().figures["neighbours_kept"] == 1


class Encoder(nn.Module):
    def forward(self, vectors):
        return {"sentence_embedding": vectors * 1}


def test_lost_neighbours_fail_a_model_whose_tensors_pass():
    def judge(*tolerances):
        noise = 0.05 * torch.randn(40, 16, generator=torch.Generator().manual_seed(1))
        noisy = lambda model: lambda it: model(it + noise)  # noqa: E731
        return accuracy.check(Encoder(), inputs, noisy, tolerances=tolerances, precision="int8")

    inputs = (1 + 0.1 * torch.randn(40, 16),)
    result = judge()
    assert result.status == "fail_accuracy"
    assert [(each.name, each.rule) for each in result.failures] == [("embeddings", "neighbours")]
    assert "of each text's 10 nearest neighbours are kept" in str(result)
    excused = judge(Tolerance("embeddings", neighbours=np.float32(0.5), reason="near duplicates"))
    assert (excused.status, excused.unneeded_tolerances) == ("pass", ())


def test_a_stored_result_without_the_later_fields_opens():
    result = accuracy.check(*mlp())
    expected = result.to_dict()
    del vars(result)["options"], vars(result)["embeddings"]
    assert pickle.loads(pickle.dumps(result)).to_dict() == expected
