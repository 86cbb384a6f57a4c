"""An embedding that is tied to a frozen head reads its rows from the packed weight."""

import copy
import pickle

import pytest
import torch
from support.stored import TOKENS, frozen
from torch import nn

import primcache
from primcache.models.frozen import Contents, FrozenWeight


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_are_those_of_the_weight_and_no_others_are_unpacked(dtype, precision, monkeypatch):
    model = frozen(dtype, precision=precision)
    assert type(model.words.weight) is FrozenWeight
    assert model.words.weight is model.head.weight
    table = model.head.weight.clone()
    monkeypatch.setattr(Contents, "values", None)
    for shape in [(), (0,), (2, 0), (1,), (16,), (3, 37)]:
        tokens = torch.randint(37, shape)
        assert torch.equal(model.words(tokens), table[tokens])
        assert torch.equal(model.words(tokens.int()), table[tokens])


@pytest.mark.parametrize("token", [-1, 37, 48])
def test_a_token_outside_the_table_is_refused(token):
    with pytest.raises(IndexError, match=f"expected 0 to 36, got {token}"):
        frozen(precision="int8").words(torch.tensor([3, token]))


def test_an_excluded_or_renormalised_table_stays_plain():
    assert type(frozen(precision="int8", exclude="words").words.weight) is nn.Parameter
    model = nn.Sequential(nn.Embedding(5, 8, max_norm=1), nn.Linear(8, 5))
    model[1].weight = model[0].weight
    assert type(primcache.optimize(model, freeze=True)[0].weight) is nn.Parameter


@pytest.mark.parametrize("precision", [None, "int8"])
def test_the_tie_outlives_copies_casts_and_restoring(precision):
    model = frozen(precision=precision)
    expected, state = model(TOKENS), model.state_dict()
    assert state["words.weight"].data_ptr() == state["head.weight"].data_ptr() != 0
    primcache.optimize(model, precision=precision, freeze=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert torch.equal(twin.cpu()(TOKENS), expected)
        assert twin.bfloat16()(TOKENS).dtype == torch.bfloat16
        assert twin.words.weight is twin.head.weight
        assert type(twin.words.weight) is FrozenWeight
    primcache.restore(model)
    assert (type(model.words), type(model.words.weight)) == (nn.Embedding, nn.Parameter)
    assert model.words.weight is model.head.weight


def test_thawing_gives_the_table_its_class_back():
    assert type(primcache.optimize(frozen()).words) is nn.Embedding


@pytest.mark.heavy
@pytest.mark.parametrize("backend", ["primcache", "aot_eager"])
def test_a_compiled_table_unpacks_only_its_rows(backend, monkeypatch):
    model = frozen(precision="int8")
    pair = nn.Sequential(model.words, model.head)
    expected = pair(TOKENS)
    monkeypatch.setattr(Contents, "values", None)
    assert torch.equal(torch.compile(pair, backend=backend, fullgraph=True)(TOKENS), expected)
