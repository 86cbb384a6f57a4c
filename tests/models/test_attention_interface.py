"""How attention is put into transformers' models, and what is left to their own code."""

import copy
import pickle

import pytest
import torch
from support import families
from support.families import LAYERS, build, padded
from support.processes import run_python
from support.small_models import assert_same
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import primcache

SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def attentions_in(model, batch=None):
    with primcache.record() as recording:
        model(**batch or padded((5, 3)))
    return sum(event.op == "scaled_dot_product_attention" for event in recording.events)


def reasons(model):
    return [it.reason for it in primcache.explain(model).layers if it.kind.endswith("Attention")]


def test_a_model_that_shares_the_configuration_is_untouched():
    model = primcache.optimize(families.llama())
    assert (attentions_in(model), attentions_in(type(model)(model.config))) == (LAYERS, 0)


def test_copies_keep_it_and_saved_or_restored_models_do_not(tmp_path):
    model = families.llama()
    classes = [*map(type, model.modules())]
    primcache.optimize(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert attentions_in(other) == LAYERS
        assert primcache.restore(other).model.layers[0].self_attn.config is other.config
    for saved in (model, families.llama(attention="primcache")):
        saved.save_pretrained(tmp_path)
        assert not any(b"primcache" in path.read_bytes() for path in tmp_path.iterdir())
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="primcache")
    assert attentions_in(loaded) == LAYERS
    assert attentions_in(primcache.restore(model)) == 0
    assert [*map(type, model.modules())] == classes


def test_exclude_and_explain_go_by_module():
    model = primcache.optimize(families.llama(), exclude="*.0.self_attn")
    assert attentions_in(model) == 1
    assert reasons(model) == ["excluded, or not optimised", ""]


def test_a_later_choice_of_implementation_is_honoured():
    model = primcache.optimize(families.llama())
    model.set_attn_implementation("eager")
    assert len(model(**padded((5, 3)), output_attentions=True).attentions) == LAYERS
    assert attentions_in(model) == 0
    assert reasons(model)[0] == "its attn_implementation is 'eager', and only 'sdpa' is replaced"
    model.set_attn_implementation("sdpa")
    assert attentions_in(model) == LAYERS


def test_a_replaced_sdpa_is_honoured(monkeypatch):
    def values_only(module, query, key, value, *_, **__):
        return value.transpose(1, 2), None

    model, plain, batch = primcache.optimize(families.bert()), families.bert(), padded((5, 3))
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", values_only)
    assert_same(model(**batch)[0], plain(**batch)[0])
    assert attentions_in(model) == 0


def test_an_unknown_argument_goes_to_sdpa():
    model = primcache.optimize(families.llama())
    assert attentions_in(model, padded((5, 3)) | {"novelty": 1}) == 0


def gemma2(attention):
    own = {"attn_logit_softcapping": 0.5, "initializer_range": 0.5}
    return build("Gemma2Model", attention, **DECODER, **own)


def gpt_oss(attention):
    return build("GptOssModel", attention, **DECODER, num_local_experts=4)


def bloom(attention):
    return build("BloomModel", attention, **SIZES, initializer_range=0.2)


@pytest.mark.parametrize("family", [gemma2, gpt_oss, bloom], ids=["softcap", "sinks", "its own"])
@pytest.mark.parametrize("lengths", [(7,), (7, 4)])
def test_by_name_what_sdpa_lacks_is_left_to_eager(family, lengths):
    model, batch = family("primcache"), padded(lengths)
    assert_same(model(**batch)[0], family("eager")(**batch)[0])
    assert attentions_in(model) == 0


@pytest.mark.parametrize("family", [families.llama, families.bert, families.whisper])
def test_by_name_attention_weights_are_eagers(family):
    model, eager = family(attention="primcache"), family(attention="eager")
    batch = families.batch_for(model, (6, 6)) | {"output_attentions": True}
    if family is families.whisper:
        model, eager = model.model.encoder, eager.model.encoder
    assert_same(torch.stack(model(**batch).attentions), torch.stack(eager(**batch).attentions))


@pytest.mark.parametrize("attention", ["sdpa", "primcache"])
def test_it_compiles_whole(attention, compile_model):
    model, batch = families.llama(attention=attention, num_hidden_layers=1), padded((5, 3))
    expected = families.llama(num_hidden_layers=1)(**batch).logits
    assert_same(compile_model(primcache.optimize(model))(**batch).logits, expected)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "imports",
    [
        "import primcache; assert not {'torch', 'transformers'} & sys.modules.keys()",
        "import transformers.modeling_utils, primcache",
        "import transformers.masking_utils, primcache",
    ],
)
def test_the_name_is_known_whatever_is_imported_first(imports):
    program = f"""
import sys
{imports}
import torch, transformers.modeling_utils
assert "primcache" in transformers.AttentionInterface()
assert "primcache" in transformers.AttentionMaskInterface()
config = transformers.BertConfig(vocab_size=9, hidden_size=24, num_hidden_layers=1)
model = transformers.AutoModel.from_config(config, attn_implementation="primcache").eval()
assert "primcache.ops" not in sys.modules
with torch.no_grad():
    model(torch.ones(1, 4).long())
assert primcache.stats().calls == 1
"""
    run_python(program)
