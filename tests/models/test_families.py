"""Today's transformer families under `optimize`: eager's tokens, from primcache's operators."""

from collections import Counter

import pytest
import torch
import transformers
from support import families
from support.families import LAYERS, batch_for
from support.routes import assert_default_kernel
from support.small_models import assert_same

import primcache

ATTENTION, RMS = "scaled_dot_product_attention", "model_rms_norm"
STEPS = 8


def generate(model, batch, **options):
    keep = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    return model.generate(**batch, max_new_tokens=STEPS, min_new_tokens=STEPS, **keep, **options)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.cat(actual.logits), torch.cat(expected.logits))


def operators_of(recording):
    assert [event for event in recording.events if event.outcome == "fallback"] == []
    return Counter(event.op for event in recording.events)


def calls_to_generate(family):
    """Of attention, of RMS norm and of layer norm."""
    if family in (families.t5, families.whisper):
        attention, norms = LAYERS + STEPS * 2 * LAYERS, 2 * LAYERS + 1 + STEPS * (3 * LAYERS + 1)
        return (attention, norms, 0) if family is families.t5 else (attention, 0, norms)
    if family is families.phi:
        return STEPS * LAYERS, 0, STEPS * (LAYERS + 1)
    return STEPS * LAYERS, STEPS * ((4 if family is families.qwen3 else 2) * LAYERS + 1), 0


@pytest.mark.parametrize("family", families.GENERATORS)
@pytest.mark.parametrize(
    ("lengths", "options"),
    [((9,), {}), ((9, 4, 7), {}), ((3, 8), {"num_beams": 3})],
    ids=["alone", "padded", "beams"],
)
def test_generation_gives_eagers_tokens(family, lengths, options):
    model = family()
    batch = batch_for(model, lengths)
    expected = generate(model, batch, **options)
    with primcache.record() as recording:
        actual = generate(primcache.optimize(model), batch, **options)
    assert_same_generation(actual, expected)
    ran = operators_of(recording)
    for event in recording.events:
        assert_default_kernel(event)
    assert (ran[ATTENTION], ran[RMS], ran["layer_norm"]) == calls_to_generate(family)
    assert ran["linear"] > STEPS * LAYERS * 6


@pytest.mark.parametrize("family", [families.llama, families.mistral, families.t5])
@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_a_static_cache_gives_eagers_tokens(family, lengths):
    model = family()
    batch = batch_for(model, lengths)
    expected = generate(model, batch)
    with primcache.record() as recording:
        actual = generate(primcache.optimize(model), batch, cache_implementation="static")
    assert_same_generation(actual, expected)
    assert operators_of(recording)[ATTENTION] == calls_to_generate(family)[0]


@pytest.mark.parametrize("family", families.GENERATORS)
def test_the_implementation_can_be_asked_for_by_name(family):
    model = family(attention="eager")
    batch = batch_for(model)
    expected = generate(model, batch)
    with primcache.record() as recording:
        assert_same_generation(generate(family(attention="primcache"), batch), expected)
    assert operators_of(recording) == {ATTENTION: calls_to_generate(family)[0]}


@pytest.mark.parametrize("family", families.ENCODERS)
@torch.no_grad()
def test_encoders_give_eagers_states(family):
    model = family()
    batch = batch_for(model)
    expected = model(**batch)
    with primcache.record() as recording:
        actual = primcache.optimize(model)(**batch)
    assert_same(actual.last_hidden_state, expected.last_hidden_state)
    assert_same(actual.pooler_output, expected.pooler_output)
    ran = operators_of(recording)
    for event in recording.events:
        assert_default_kernel(event)
    assert (ran[ATTENTION], ran["layer_norm"]) == (LAYERS, 2 * LAYERS + 1)


@pytest.mark.parametrize("family", [families.llama, families.gemma, families.t5])
@torch.no_grad()
def test_bfloat16_models_are_as_close_to_float32_as_eager(family):
    model = family().bfloat16().float()
    batch = families.padded((9, 9))
    batch["labels"] = batch["input_ids"]
    exact, eager = model(**batch).logits, model.bfloat16()(**batch).logits
    with primcache.record() as recording:
        actual = primcache.optimize(model)(**batch).logits
    assert actual.dtype == torch.bfloat16
    assert (actual - exact).norm() < 1.5 * (eager - exact).norm()
    assert {ATTENTION, RMS} <= operators_of(recording).keys()


@pytest.mark.parametrize("family", [families.llama, families.gemma, families.t5])
def test_training_draws_and_differentiates_as_eager(family):
    def gradients(model):
        torch.manual_seed(1)
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    batch = families.padded((9, 4))
    expected = gradients(family(attention_dropout=0.3))
    assert_same(gradients(primcache.optimize(family(attention_dropout=0.3))), expected)


@pytest.mark.parametrize("family", [families.llama, families.t5])
def test_on_the_route_of_onednn_attention_and_rms_norms_stay_with_the_model(family):
    model = family()
    batch = batch_for(model)
    expected = generate(model, batch)
    with primcache.override(route="onednn"), primcache.record() as recording:
        assert_same_generation(generate(primcache.optimize(model), batch), expected)
    assert operators_of(recording).keys() - {"gelu"} == {"linear"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("AutoModelForSeq2SeqLM", "google/flan-t5-small"),
        ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
    ],
)
def test_pretrained_models_give_eagers_tokens(kind, name):
    model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    is_speech = model.main_input_name == "input_features"
    if is_speech:
        chirp = torch.linspace(0, 150, 32_000).square().sin().numpy()
        extract = transformers.AutoFeatureExtractor.from_pretrained(name)
        batch = dict(extract(chirp, sampling_rate=16_000, return_tensors="pt"), language="en")
    else:
        side = "right" if model.config.is_encoder_decoder else "left"
        tokenize = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        texts = ["A cache is", "Translate to German: the house by the river is very old."]
        batch = tokenize(texts, padding=True, return_tensors="pt")
    expected = generate(model, batch)
    primcache.optimize(model, skip_padding=not is_speech)
    with primcache.record() as recording:
        assert_same_generation(generate(model, batch), expected)
    assert {"linear", ATTENTION, "layer_norm" if is_speech else RMS} <= {*operators_of(recording)}
