"""``attn_implementation="primcache"`` gives eager's answer, whatever a model makes of the name."""

import pytest
import torch
from support.architectures import batch_for, build
from support.routes import on_default_kernels
from support.small_models import assert_same
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import primcache

ATTENTION = "scaled_dot_product_attention"


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def needs(kind):
    if kind not in MODEL_MAPPING_NAMES:
        pytest.skip(f"this release of transformers has no {kind}")


@pytest.mark.parametrize("lengths", [(7,), (7, 4)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt_oss", {}), ("gemma2", {"attn_logit_softcapping": 0.05})],
    ids=["sinks", "soft capping"],
)
def test_optimize_keeps_what_only_eager_computes(kind, settings, lengths):
    model = primcache.optimize(build(kind, "primcache", **settings))
    batch = batch_for(model, lengths)
    with on_default_kernels():
        assert_same(model(**batch).logits, build(kind, "eager", **settings)(**batch).logits)


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_optimize_keeps_the_attention_maps(kind):
    model = primcache.optimize(build(kind, "primcache"))
    batch = batch_for(model, (6, 6)) | {"output_attentions": True}
    expected = build(kind, "eager")(**batch).attentions
    assert_same(torch.stack(model(**batch).attentions), torch.stack(expected))


def test_explain_says_that_an_optimised_model_with_sinks_attends_eagerly():
    layers = primcache.explain(primcache.optimize(build("gpt_oss", "primcache"))).layers
    assert [it.taken for it in layers if it.kind == "GptOssAttention"] == [False, False]


@pytest.mark.parametrize("prepare", [lambda it: it, primcache.optimize], ids=["alone", "optimised"])
def test_code_with_a_case_for_sdpa_gets_a_mask_that_it_can_slice(prepare):
    kind = "gemma4_unified_text"
    needs(kind)
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
    settings = layers | {"num_kv_shared_layers": 2}
    model = prepare(build(kind, "primcache", **settings))
    batch = batch_for(model, (9,)) | {"logits_to_keep": 3}
    with on_default_kernels() as recording:
        assert_same(model(**batch).logits, build(kind, "eager", **settings)(**batch).logits)
    assert sum(event.op == ATTENTION for event in recording.events) == 4


@pytest.mark.parametrize("kind", ["gpt_neo", "gptj", "falcon", "modernbert", "minimax_m3_vl_text"])
def test_a_model_that_lists_its_own_implementations_works(kind):
    """Which of these have such a list depends on the release of transformers."""
    needs(kind)
    model = build(kind, "primcache")
    batch = batch_for(model)
    kept = batch["attention_mask"].bool()
    assert_same(model(**batch).logits[kept], build(kind, "eager")(**batch).logits[kept])


def test_a_list_in_a_part_of_a_model_leaves_the_whole_to_eager():
    model = build("git", "primcache")
    configs = model.config, model.config.vision_config
    assert [config._attn_implementation for config in configs] == ["eager", "eager"]
