"""``optimize(model, skip_padding=True)``."""

import copy
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from support import families, model_families, small_models
from support.families import LAYERS, build, padded
from support.small_models import assert_same
from torch import nn

import primcache

LENGTHS = (9, 4, 7)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def skipping(model, **options):
    return primcache.optimize(model, skip_padding=True, **options)


def rows_of(recording):
    """How many rows each linear layer got."""
    shapes = [event.operands.split(":")[2] for event in recording.events if event.op == "linear"]
    return [math.prod(map(int, shape.split("x")[:-1])) for shape in shapes]


def assert_same_where_kept(actual, expected, batch):
    kept = batch["attention_mask"].bool()
    assert_same(actual[kept], expected[kept])
    assert actual.isfinite().all()


def assert_skips(model, expected, batch):
    with primcache.record() as recording:
        actual = model(**batch)[0]
    assert_same_where_kept(actual, expected, batch)
    assert rows_of(recording)[: 6 * LAYERS] == [batch["attention_mask"].sum()] * 6 * LAYERS


def mpnet():
    return build("MPNetModel", **SIZES, num_attention_heads=2)


def distilbert():
    return build("DistilBertModel", vocab_size=99, dim=32, n_layers=2, n_heads=2, hidden_dim=64)


def eager_bert():
    return families.bert(attention="eager")


@pytest.mark.parametrize(
    "family", [families.bert, eager_bert, mpnet, distilbert, *families.DECODERS]
)
def test_only_kept_positions_are_computed(family):
    model = family()
    batch = families.batch_for(model, LENGTHS)
    expected = model(**batch)[0]
    assert_skips(skipping(model), expected, batch)


@pytest.mark.parametrize(
    "family", [families.bert, eager_bert, mpnet, families.llama, small_models.gpt2]
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_any_pattern_of_padding(family, dtype):
    plain, model = family(), skipping(family())
    model.load_state_dict(plain.state_dict())
    for share in (0.2, 0.5, 0.9):
        mask = torch.rand(5, 8) < share
        mask[3] = False
        batch = {"input_ids": torch.randint(99, (5, 8)), "attention_mask": mask.to(dtype)}
        actual, expected = model(**batch), plain(**batch)
        assert_same_where_kept(actual[0], expected[0], batch)
        if "pooler_output" in expected:
            assert_same(actual.pooler_output, expected.pooler_output)


@pytest.mark.parametrize("family", [families.llama, families.mistral, families.t5])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generation_gives_eagers_tokens(family, options):
    model = family()
    batch = families.batch_for(model, LENGTHS) | options | {"max_new_tokens": 6}
    expected = model.generate(**batch)
    assert torch.equal(skipping(model).generate(**batch), expected)


def test_the_mask_says_nothing_of_a_decoders_positions():
    model, batch = families.t5(), padded(LENGTHS)
    batch["decoder_input_ids"] = torch.randint(3, 99, (3, 9))
    expected = model(**batch).logits
    skipping(model)
    with primcache.record() as recording:
        assert_same(model(**batch).logits, expected)
    assert rows_of(recording) == [sum(LENGTHS)] * 7 * LAYERS + [27] * (11 * LAYERS + 1)


def test_relative_embeddings_in_the_masks_shape_are_not_taken_for_positions():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "share_att_key": True}
    model = build("DebertaV2Model", **SIZES, **relative, num_attention_heads=2, position_buckets=8)
    for parameter in model.parameters():
        parameter *= 10 if parameter.dim() == 2 else 1
    batch = {name: tensor[1:] for name, tensor in padded((16, 5)).items()}
    expected = model(**batch)[0]
    assert_same_where_kept(skipping(model)(**batch)[0], expected, batch)


def test_other_calls_compute_every_position():
    model, batch = families.bert(), padded(LENGTHS)
    square = batch | {"attention_mask": batch["attention_mask"].bool()[:, None, None]}
    expected = model(**batch)[0]
    skipping(model)
    with torch.enable_grad():
        assert_same(model(**batch)[0], expected)
    assert_same(model(**square)[0], expected)
    assert_same(primcache.optimize(model)(**batch)[0], expected)


def test_a_nan_stays_in_its_sequence():
    embeds, mask = torch.randn(3, 9, 32), padded(LENGTHS, "left")["attention_mask"]
    embeds[0, -1] = torch.nan
    states = skipping(families.bert())(inputs_embeds=embeds, attention_mask=mask)[0]
    assert states[0].isnan().all()
    assert states[1:].isfinite().all()


def test_hooks_and_hidden_states_have_the_usual_shapes():
    model, batch, shapes = families.bert(), padded(LENGTHS), []
    expected = model(**batch, output_hidden_states=True).hidden_states
    layer = skipping(model).encoder.layer[0].intermediate.dense
    layer.register_forward_hook(
        lambda _, given, result: shapes.extend((given[0].shape, result.shape))
    )
    actual = model(**batch, output_hidden_states=True).hidden_states
    assert shapes == [(3, 9, 32), (3, 9, 64)]
    for pair in zip(actual, expected, strict=True):
        assert_same_where_kept(*pair, batch)


def test_each_thread_has_its_own_mask():
    model, batches = families.bert(), [padded((9, 2)), padded((3, 9)), padded((9, 9))]
    expected = [model(**batch)[0] for batch in batches]
    barrier = threading.Barrier(len(batches), timeout=30)

    def meet(*_):
        barrier.wait()

    skipping(model).encoder.layer[1].register_forward_pre_hook(meet)
    with ThreadPoolExecutor(len(batches)) as pool:
        actual = pool.map(torch.no_grad()(lambda batch: model(**batch)[0]), batches)
        for each in zip(actual, expected, batches, strict=True):
            assert_same_where_kept(*each)


def test_an_interrupted_call_leaves_no_mask_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model, rows = families.bert(), torch.randn(3, 9, 32)
    layer = model.encoder.layer[0].intermediate
    expected = layer(rows)
    skipping(model).pooler.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(**padded(LENGTHS))
    assert_same(layer(rows), expected)


class Pooled(nn.Module):
    def __init__(self, is_masked):
        super().__init__()
        self.bert, self.is_masked = families.bert(), is_masked

    def forward(self, tokens, mask):
        states = self.bert(tokens, mask)[0]
        return (states * mask[..., None] if self.is_masked else states).mean(1)


class Smoothed(nn.Linear):
    def forward(self, input):
        return super().forward(input).cumsum(1)


def smoothed_bert():
    model = families.bert()
    model.encoder.layer[0].intermediate.dense = Smoothed(32, 64)
    return model


def funnel():
    sizes = {"d_model": 32, "d_inner": 64, "n_head": 2, "d_head": 16, "block_sizes": [1, 1]}
    return build("FunnelModel", vocab_size=99, **sizes)


def test_a_wrapper_that_heeds_the_mask_is_taken():
    model, batch = Pooled(is_masked=True), padded(LENGTHS).values()
    expected = model(*batch)
    skipping(model)
    with primcache.record() as recording:
        assert_same(model(*batch), expected)
    assert rows_of(recording)[0] == sum(LENGTHS)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Pooled(is_masked=False), "depend on its padding"),
        (smoothed_bert, "depend on its padding"),
        (lambda: model_families.deberta_v2()[0], "Conv1d"),
        (lambda: build("FNetModel", **SIZES), "FNetModel"),
        (lambda: build("BigBirdModel", **SIZES, num_attention_heads=2), "replaces its own"),
        (funnel, "depend on its padding"),
        (families.whisper, "Conv1d"),
        (small_models.mlp, "takes an attention_mask"),
        (lambda: nn.ModuleList([families.bert()]), "can't be tried"),
    ],
)
def test_a_refused_model_is_unchanged(make, reason):
    def state():
        return [(type(it), it.training, len(it._forward_hooks)) for it in model.modules()]

    model = make().train()
    before, random = state(), torch.get_rng_state()
    with pytest.raises(ValueError, match=f"skip_padding: expected .*, got .*{reason}"):
        skipping(model)
    assert state() == before
    assert torch.equal(torch.get_rng_state(), random)


def test_copies_skip_and_saved_or_restored_models_do_not(tmp_path):
    model, batch = families.bert(), padded(LENGTHS)
    expected, classes = model(**batch)[0], [*map(type, model.modules())]
    skipping(skipping(model), freeze=True)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_skips(other, expected, batch)
    assert sum("skips padding" in it.reason for it in primcache.explain(model).layers) == 6 * LAYERS
    model.save_pretrained(tmp_path)
    assert "primcache" not in (tmp_path / "config.json").read_text()
    for plain in (transformers.AutoModel.from_pretrained(tmp_path), primcache.restore(model)):
        assert [*map(type, plain.modules())] == classes
        assert torch.equal(plain(**batch)[0], expected)


def test_it_keeps_a_lower_precision():
    batch = padded(LENGTHS)
    expected = primcache.optimize(families.bert(), precision="bfloat16")(**batch)[0]
    assert_skips(skipping(families.bert(), precision="bfloat16", freeze=True), expected, batch)


def test_adapters_may_come_before_or_after():
    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["up_proj", "q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    batch = padded(LENGTHS, "left")
    expected = adapted(families.llama())(**batch)[0]
    for model in (skipping(adapted(families.llama())), adapted(skipping(families.llama()))):
        with primcache.record() as recording:
            assert_same_where_kept(model(**batch)[0], expected, batch)
        assert rows_of(recording)[0] == sum(LENGTHS)


def test_an_export_has_only_torchs_operators():
    model, batch = families.bert(num_hidden_layers=1), padded(LENGTHS)
    expected = model(**batch)[0]
    program = torch.export.export(skipping(model), (), batch)
    assert "primcache" not in program.graph_module.code
    assert_same(program.module()(**batch)[0], expected)


def test_excluded_modules_compute_every_position():
    model, batch = families.llama(), padded(LENGTHS, "left")
    expected = model(**batch)[0]
    skipping(model, exclude="*.up_proj")
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
    assert_skips(model, expected, batch)


def test_it_still_compiles_whole(compile_model):
    model, batch = families.bert(num_hidden_layers=1), padded(LENGTHS)
    expected = model(**batch)[0]
    assert_same_where_kept(compile_model(skipping(model))(**batch)[0], expected, batch)


def test_the_flag_is_a_bool():
    with pytest.raises(TypeError, match="skip_padding must be True or False, got 1"):
        primcache.optimize(families.bert(), skip_padding=1)
