"""With ``skip_padding``, whatever reads a padded position gets eager's value there."""

import pickle

import pytest
import torch
from sentence_transformers import SentenceTransformer
from support.architectures import batch_for, build
from support.routes import on_default_kernels
from support.small_models import assert_same
from torch import nn

import primcache


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def skipping(model):
    return primcache.optimize(model, skip_padding=True)


def rows_of_first_product(function):
    with on_default_kernels() as recording:
        function()
    shape = next(it for it in recording.events if it.op == "linear").operands.split(":")[2]
    return torch.Size(map(int, shape.split("x")[:-1])).numel()


def next_tokens(batch):
    return {"labels": batch["input_ids"].where(batch["attention_mask"] == 1, -100)}


def all_tokens(batch):
    return {"labels": batch["input_ids"]}


def spans(_):
    return {"start_positions": torch.tensor([1, 2, 0]), "end_positions": torch.tensor([5, 3, 6])}


@pytest.mark.parametrize(
    ("kind", "head", "side", "targets"),
    [
        ("llama", None, "left", next_tokens),
        ("llama", None, "right", all_tokens),
        ("bert", None, "right", all_tokens),
        ("bert", "BertForQuestionAnswering", "right", spans),
    ],
)
def test_a_loss_is_eagers(kind, head, side, targets):
    model = build(kind, head=head)
    batch = batch_for(model, side=side)
    expected = model(**batch, **targets(batch)).loss
    for each in (skipping(model), pickle.loads(pickle.dumps(model))):
        assert_same(each(**batch, **targets(batch)).loss, expected)
        assert rows_of_first_product(lambda each=each: each(**batch)) in (20, 22)
    assert type(primcache.restore(model)) is type(build(kind, head=head))


def test_positions_that_are_picked_by_index_are_eagers():
    model = build("llama")
    batch = batch_for(model) | {"logits_to_keep": torch.tensor([5, 7])}
    expected = model(**batch).logits
    assert_same(skipping(model)(**batch).logits, expected)


@pytest.mark.parametrize("kind", ["bloom", "mpt", "xglm", "gpt_neox_japanese", "llama"])
def test_a_decoder_computes_its_last_position(kind):
    model, base = build(kind), build(kind).base_model
    batch = batch_for(model, (9, 4))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    tokens, states = model.generate(**batch, **options), base(**batch)[0]
    assert torch.equal(skipping(model).generate(**batch, **options), tokens)
    assert_same(skipping(base)(**batch)[0][:, -1], states[:, -1])
    assert rows_of_first_product(lambda: base(**batch)) == 9 + 4 + 1


class CallsForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = build("bert", head="BertModel")

    def forward(self, features):
        return self.model.forward(**features)[0][:, 0]


def test_a_wrapper_may_call_forward_itself():
    model = CallsForward()
    batch = batch_for(model.model)
    expected = model(batch)
    assert_same(skipping(model)(batch), expected)
    assert rows_of_first_product(lambda: model(batch)) == 20
    assert "forward" not in vars(model.model)


def test_a_sentence_transformer_is_taken_whole():
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["A short one.", "Shapes keep changing, and the cache has to cope with all of them."]
    expected = model.encode(texts, convert_to_tensor=True)
    assert_same(skipping(model).encode(texts, convert_to_tensor=True), expected)
    tokens = sum(map(len, model.tokenizer(texts)["input_ids"]))
    assert rows_of_first_product(lambda: model.encode(texts)) == tokens
