import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import small_models
from support.outcomes import in_onednn
from support.small_models import assert_same
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import primcache
from primcache.models import modules
from primcache.models.optimization import options_of


def run_both(model, input, calls):
    with torch.no_grad():
        expected = model(input.clone())
        primcache.optimize(model)
        with in_onednn(calls):
            actual = model(input.clone())
    assert_same(actual, expected)
    assert actual.stride() == expected.stride()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(6, 5, bias=False), (2, 3, 6)),
        (lambda: nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 11)),
        (lambda: nn.Conv2d(4, 6, 3, padding="same", dilation=2), (4, 9, 9)),
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9, 9)),
        (lambda: nn.Conv3d(2, 4, 2), (1, 2, 5, 5, 5)),
        (lambda: nn.LayerNorm((3, 6), elementwise_affine=False), (2, 3, 6)),
        (lambda: nn.ELU(0.5, inplace=True), (4, 6)),
        (lambda: nn.GELU("tanh"), (4, 6)),
        (nn.Mish, (4, 6)),
        (lambda: nn.Softplus(2), (4, 6)),
    ],
)
def test_each_kind_of_module_runs_in_onednn(make, shape):
    run_both(make(), torch.randn(shape), calls=1)


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "mish"])
def test_activations_of_transformers_run_in_onednn(name):
    from transformers.activations import ACT2FN

    run_both(ACT2FN[name], torch.randn(4, 6), calls=1)


def test_identity_state_and_hooks_survive():
    model = small_models.mlp()
    seen = []
    model[0].register_forward_hook(lambda _, __, output: seen.append(output.shape))
    before = list(model.state_dict()), list(model.parameters()), list(model.modules()), repr(model)
    assert primcache.optimize(model) is model
    assert list(model.state_dict()) == before[0]
    assert all(now is then for now, then in zip(model.parameters(), before[1], strict=True))
    assert (list(model.modules()), repr(model)) == before[2:]
    assert isinstance(model[0], nn.Linear)
    with torch.no_grad(), in_onednn(5):
        model(torch.randn(3, 24))
        model[0](input=torch.randn(2, 24))
    assert seen == [(3, 40), (2, 40)]


def test_is_idempotent_and_restore_undoes_it():
    model = small_models.mlp()
    originals = [type(module) for module in model]
    once = [type(module) for module in primcache.optimize(model)]
    assert [type(module) for module in primcache.optimize(model)] == once != originals
    with torch.no_grad():
        model(torch.randn(3, 24))
    assert [type(module) for module in primcache.restore(model)] == originals
    assert primcache.explain(model).startswith("0 taken, 4 left, 0 bytes packed")
    with in_onednn(0):
        model(torch.randn(3, 24))


def test_restore_reaches_under_a_later_parametrization():
    layer = parametrizations.weight_norm(primcache.optimize(nn.Linear(4, 4)))
    parametrize.remove_parametrizations(primcache.restore(layer), "weight")
    assert type(layer) is nn.Linear


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_is_optimised_and_has_its_own_weights(duplicate):
    model, input = primcache.optimize(small_models.mlp()), torch.randn(3, 24)
    with torch.no_grad():
        expected = model(input)
        twin = duplicate(model)
        model[3].weight.zero_()
        with primcache.record() as recording:
            assert torch.equal(twin(input), expected)
    assert [event.outcome for event in recording.events] == ["hit"] * 4


def test_a_stored_model_of_format_1_opens():
    stored = Path(__file__).parents[1] / "data" / "optimized_model_format_1.pt"
    model, input, expected = torch.load(stored, weights_only=False)
    with torch.no_grad(), in_onednn(4):
        assert_same(model(input), expected)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 1 to 3, got format 4"):
        modules._unpickle(4, nn.Linear)


def test_tied_weights_and_save_pretrained(tmp_path):
    model, tokens = primcache.optimize(small_models.gpt2()), torch.randint(99, (1, 7))
    assert model.lm_head.weight is model.transformer.wte.weight
    with torch.no_grad():
        model(tokens)
        model.transformer.wte.weight.mul_(2)
        model.save_pretrained(tmp_path)
        plain = type(model).from_pretrained(tmp_path)
        with in_onednn(16):
            assert_same(model(tokens).logits, plain(tokens).logits)


class Doubled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class Renamed(nn.Linear):
    pass


def test_explain_says_what_was_left_and_why():
    patched = nn.Linear(4, 4)
    patched.forward = torch.neg
    layers = {
        "plain": (Renamed(4, 4), "taken"),
        "own": (Doubled(4, 4), "its own forward"),
        "patched": (patched, "its own forward"),
        "lazy": (nn.LazyLinear(4), "lazy"),
        "normed": (parametrizations.spectral_norm(nn.Linear(4, 4)), "parametrization"),
        "head": (nn.Linear(4, 4), "excluded"),
        "wide": (nn.Linear(4, 4).double(), "float64"),
        "table": (nn.Embedding(4, 4), "nothing faster"),
    }
    model = nn.ModuleDict({name: layer for name, (layer, _) in layers.items()})
    primcache.optimize(model, exclude=["head"])
    with torch.no_grad(), in_onednn(1):
        for name in ("plain", "own", "patched", "normed", "head"):
            model[name](torch.randn(2, 4))
    summary, *lines = primcache.explain(model).splitlines()
    rows = {name: line for line in lines for name in layers if name in line.rpartition("(")[2]}
    assert summary.startswith("1 taken")
    assert "bytes packed" in rows["plain"]
    for name, (_, words) in layers.items():
        assert words in rows[name]


def test_exclude_takes_patterns_and_whole_subtrees():
    model = primcache.optimize(small_models.bert(), exclude=["encoder.layer.0", "*.LayerNorm"])
    with torch.no_grad(), in_onednn(6 + 1 + 1):
        model(torch.randint(99, (1, 5)))


def test_a_model_and_its_copies_tell_their_options():
    assert options_of(small_models.bert()) is None
    plain = {"exclude": (), "precision": None}
    plain |= dict.fromkeys(("freeze", "skip_padding", "compile"), False)
    for given in (
        {},
        {"exclude": ("encoder.layer.0", "pooler"), "precision": "int8"},
        {"freeze": True, "skip_padding": True, "compile": True},
    ):
        model = primcache.optimize(small_models.bert(), **given)
        assert options_of(model) == options_of(saved_and_loaded(model)) == plain | given
        assert options_of(primcache.restore(model)) is None


def test_bad_arguments_change_nothing():
    model = small_models.mlp()
    with pytest.raises(ValueError, match=r"expected the name of a module.*got 'haed'"):
        primcache.optimize(model, exclude=["0", "haed"])
    assert type(model[3]) is nn.Linear
    with pytest.raises(TypeError, match=r"expected a torch\.nn\.Module, got dict"):
        primcache.optimize({})


def test_tracers_see_torchs_own_operators():
    model, input = primcache.optimize(small_models.mlp()), torch.randn(3, 24)
    with torch.no_grad():
        expected = model(input)
        traced = [
            torch.fx.symbolic_trace(model),
            torch.export.export(model, (input,)).module(),
            torch.jit.trace(model, torch.zeros(3, 24)),
        ]
        for each in traced:
            assert_same(each(input), expected)
        assert_same(torch.vmap(model)(input), expected)
