"""optimize(compile=True) on transformers' architectures, against eager."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import architectures
from support.architectures import batch_for

import primcache
from primcache.models import modules
from primcache.models.capture import traces
from primcache.models.padding import skipping

pytestmark = pytest.mark.heavy

ENCODERS = "bert", "roberta", "distilbert", "albert", "mpnet", "modernbert", "electra"
DECODERS = "llama", "gpt2", "qwen3", "gemma3_text", "phi3", "gpt_neox", "opt", "smollm3"
ENCODER_DECODERS = "t5", "bart"
_SETTINGS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "smollm3": {"no_rope_layers": [1, 0]},
}
"""With these, as with sliding windows by turns, the second block only looks like the first."""


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def compiled_and_plain(kind, head=None, **options):
    plain = architectures.build(kind, head=head, **_SETTINGS.get(kind, {}))
    return primcache.optimize(copy.deepcopy(plain), compile=True, **options), plain


def blocks_of(model):
    return [traces.blocks[it] for it in model.modules() if modules.is_block(it)]


def assert_all_captured(model):
    assert blocks_of(model)
    assert [block.why_not for block in blocks_of(model) if block.why_not] == []


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kind", [*ENCODERS, *DECODERS, *ENCODER_DECODERS])
def test_blocks_run_as_programs(crossings, kind):
    model, plain = compiled_and_plain(kind)
    made = []
    for lengths in (9, 4, 7), (12, 6, 3, 8):
        batch = batch_for(model, lengths)
        with primcache.record() as recording:
            assert_close(model(**batch)[0], plain(**batch)[0])
        made.append(sum(block.made for block in blocks_of(model)))
    assert_all_captured(model)
    assert made[0] == made[1]
    assert sum(crossings) / 2 >= 0.75 * len(recording.events) > 0
    assert not [event for event in recording.events if event.outcome == "fallback"]


def generate(model, batch, **options):
    torch.manual_seed(0)
    batch = {name: batch[name] for name in ("input_ids", "attention_mask")}
    options = {"do_sample": False, "max_new_tokens": 4, "min_new_tokens": 4} | options
    output = model.generate(**batch, **options, output_logits=True, return_dict_in_generate=True)
    return output.sequences, torch.stack(output.logits)


def test_mixed_traffic_stays_in_programs(crossings):
    model, plain = compiled_and_plain("llama")
    requests = [
        ((7,), {}),
        ((9, 4, 7), {}),
        ((6, 6), {"do_sample": True}),
        ((1,), {}),
        ((5, 8), {"num_beams": 2}),
        ((9, 4, 7), {"cache_implementation": "static"}),
    ]
    for lengths, options in requests:
        batch = batch_for(model, lengths, side="left")
        crossings.clear()
        assert_close(generate(model, batch, **options), generate(plain, batch, **options))
        assert_all_captured(model)
        assert len(crossings) == 4 * 2, "one program for each token and block"
    assert [block.made > 0 for block in blocks_of(model)] == [True, False]

    batches = [batch_for(model, (length, 3), side="left") for length in range(4, 12)]
    with ThreadPoolExecutor(4) as pool:
        for actual, batch in zip(pool.map(lambda it: generate(model, it), batches), batches):  # noqa: B905
            assert_close(actual, generate(plain, batch))


def test_an_encoder_decoder_generates_with_both_captured():
    model, plain = compiled_and_plain("bart")
    batch = batch_for(model)
    assert_close(generate(model, batch), generate(plain, batch))
    assert_all_captured(model)
    assert [block.made > 0 for block in blocks_of(model)] == [True, False, True, False]


def test_attention_maps_and_hidden_states_are_still_collected():
    plain = architectures.build("bert", "eager")
    model, batch = primcache.optimize(copy.deepcopy(plain), compile=True), batch_for(plain)
    model(**batch)
    wanted = {"output_attentions": True, "output_hidden_states": True}
    actual, expected = (each(**batch, **wanted) for each in (model, plain))
    assert_close(actual.attentions, expected.attentions)
    assert_close(actual.hidden_states, expected.hidden_states)


@pytest.mark.parametrize("way", ["compile", "backend"])
@pytest.mark.parametrize(("kind", "head"), [("bert", "BertModel"), ("llama", "LlamaModel")])
def test_all_options_combine(crossings, compile_model, monkeypatch, kind, head, way):
    plain = architectures.build(kind, head=head)
    options = {"precision": "int8", "freeze": True}
    unskipped = primcache.optimize(copy.deepcopy(plain), compile=True, **options)
    model = primcache.optimize(plain, compile=way == "compile", skip_padding=True, **options)
    monkeypatch.setattr(skipping, "_call", skipping._Call())  # as on a new thread
    model = compile_model(model) if way == "backend" else model
    for lengths, side in ((9, 4, 7), "right"), ((30, 3, 21, 12), "left"):
        batch = batch_for(plain, lengths, side)
        expected, is_kept = unskipped(**batch)[0], batch["attention_mask"] == 1
        crossings.clear()
        with primcache.record() as recording:
            actual = model(**batch)[0]
        assert sum(crossings) >= 2 * 9
        assert {it.impl for it in recording.events if it.op == "linear"} == {"primcache:int8"}
        # A last bit of attention may move a value to the next step of int8.
        torch.testing.assert_close(actual[is_kept], expected[is_kept], rtol=0, atol=0.05)
        assert (actual - expected)[is_kept].abs().median() < 1e-5
        fillers = actual[1, 1:-1][~is_kept[1, 1:-1]]
        assert len(fillers) > 1
        assert (fillers == fillers[0]).all(), "padding was computed"
        assert fillers.any()


def test_a_pipeline_runs_programs(crossings):
    extract = transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    text = "Shapes keep changing."
    expected = extract(text, return_tensors=True)
    primcache.optimize(extract.model, compile=True)
    assert_close(extract(text, return_tensors=True), expected)
    assert len(crossings) == 6


def test_an_adapter_is_compiled_and_can_be_switched_off(crossings):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    plain = peft.get_peft_model(architectures.build("llama"), config).eval()
    model, batch = primcache.optimize(copy.deepcopy(plain), compile=True), batch_for(plain)
    assert_close(model(**batch)[0], plain(**batch)[0])
    with model.disable_adapter(), plain.disable_adapter():
        assert_close(model(**batch)[0], plain(**batch)[0])
    assert_all_captured(model)
    assert len(crossings) >= 4
