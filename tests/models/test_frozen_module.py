"""Whatever is done to a frozen model either works as on a plain one, or changes nothing."""

import contextlib
import copy
import inspect
import io
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import small_models
from support.comparison import assert_same_bits
from support.small_models import assert_same
from support.weights import randomised, with_packed_weights
from torch import nn
from torch.nn.utils import prune

import primcache

TOKENS = torch.tensor([[0, 3, 1]])


@pytest.fixture(autouse=True)
def serving():
    with torch.no_grad():
        yield


def frozen(model, precision=None):
    return primcache.optimize(model, precision=precision, freeze=True)


def twins(precision=None):
    """The embedding comes first, so that it shows a refusal that came half way."""
    plain = randomised(nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Linear(8, 8))).eval()
    return frozen(copy.deepcopy(plain), precision), plain


def assert_same_state(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def is_frozen(layer):
    return "frozen" in primcache.explain(layer).layers[0].reason


def nothing(*_):
    return None


def doubled(model):
    return {name: 2 * value for name, value in model.state_dict().items()}


def public(cls):
    return sorted(name for name in dir(cls) if name[0] != "_" and callable(getattr(cls, name)))


MODULE_ARGUMENTS = {
    "add_module": lambda _: ("extra", nn.Identity()),
    "register_module": lambda _: ("extra", nn.Identity()),
    "set_submodule": lambda _: ("2", nn.Identity()),
    "apply": lambda _: (nothing,),
    "forward": lambda _: (TOKENS,),
    "get_buffer": lambda _: ("1.weight",),
    "get_parameter": lambda _: ("1.weight",),
    "get_submodule": lambda _: ("1",),
    "load_state_dict": lambda model: (doubled(model),),
    "register_buffer": lambda _: ("extra", torch.ones(2)),
    "register_parameter": lambda _: ("extra", nn.Parameter(torch.ones(2))),
    "set_extra_state": lambda _: (None,),
    "to": lambda _: (torch.bfloat16,),
    "type": lambda _: (torch.float64,),
}


def call_on_module(model, name):
    arguments = (nothing,) if name.endswith("hook") else MODULE_ARGUMENTS.get(name, nothing)(model)
    options = {"compile": {"backend": "primcache"}, "to_empty": {"device": "cpu"}}.get(name, {})
    result = getattr(model, name)(*arguments or (), **options)
    if name == "to_empty":
        model.load_state_dict({key: torch.ones_like(it) for key, it in model.state_dict().items()})
    return list(result) if inspect.isgenerator(result) else result


@pytest.mark.parametrize("name", public(nn.Module))
def test_every_method_of_a_module(name):
    model, plain = twins()
    parameters = list(model.parameters())
    if name == "load_state_dict":
        with pytest.raises(RuntimeError, match="restore"):
            call_on_module(model, name)
    else:
        try:
            expected = call_on_module(plain, name)
        except Exception as error:  # there is no such device, buffer or extra state
            with pytest.raises(type(error)):
                call_on_module(model, name)
        else:
            actual = call_on_module(model, name)
            assert not isinstance(expected, list) or len(actual) == len(expected)
    assert model[1].weight is parameters[1]
    assert_same_state(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model(TOKENS), plain(TOKENS), atol=8 * eps_of(plain), rtol=0)
    assert is_frozen(model[1]) == (name not in ("double", "type", "to_empty"))


def eps_of(model):
    return torch.finfo(model[1].weight.dtype).eps


def candidate_arguments():
    other, index = torch.full((8, 8), 0.5), torch.zeros(8, 8, dtype=torch.long)
    row = torch.arange(8)
    yield from [(), (other,), (1,), (0, 1), (other, other), (0, 0, 1), ((8, 8),), (0, index)]
    yield from [(0, row), (0, row, other), (0, index, other), (other > 0, 1.0), (other > 0, other)]
    yield from [(row.float(),), (row,), (torch.float64,), ((row,), other), ((8, 8), (1, 8))]
    yield from [(lambda value: 1.0,), (other, lambda *_: 1.0), (other, other, lambda *_: 1.0)]
    yield from [(other > 0,), (nn.Parameter,), (row.float(), row.float()), (other, 0), ((1, 0),)]
    yield from [(0, row, other, "mean"), (0, index, other, "sum"), (other[None], other[None])]


def outcome(tensor, name, arguments):
    torch.default_generator.manual_seed(0)
    result = getattr(tensor, name)(*copy.deepcopy(arguments))
    return result.to_dense() if isinstance(result, torch.Tensor) else result


# These tell of the memory or the flags and not of the values, or give memory that is not filled.
NOT_OF_VALUES = {
    *("data_ptr", "const_data_ptr", "is_shared", "is_set_to", "new", "new_empty"),
    *("new_empty_strided", "storage", "storage_type", "untyped_storage"),
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["parameter", "state"])
def test_every_method_of_a_parameter(kind):
    values, tried, refused = torch.rand(8, 8) + torch.eye(8) * 8, [], []
    values = values @ values.T / 100
    layer = nn.Linear(8, 8)
    layer.weight.copy_(values)
    frozen(layer)
    for name in public(nn.Parameter):
        layer.requires_grad_(False)
        weight = layer.weight if kind == "parameter" else layer.state_dict()["weight"]
        for arguments in candidate_arguments():
            plain = nn.Parameter(values.clone(), False)
            try:
                expected = outcome(plain, name, arguments)
            except Exception:
                continue
            tried.append(name)
            try:
                actual = outcome(weight, name, arguments)
            except RuntimeError as error:
                refused.append(name)
                assert "restore" in str(error), name  # noqa: PT017
            else:
                assert torch.equal(plain, values), name
                if name not in NOT_OF_VALUES and not inspect.isclass(expected):
                    assert_same_result(actual, expected, name)
            break
        else:  # it is for another dtype, layout or device, or takes still other arguments
            for arguments in itertools.islice(candidate_arguments(), 3):
                with contextlib.suppress(Exception):
                    outcome(weight, name, arguments)
        assert torch.equal(layer.weight, values), name
    assert len(tried) > 0.8 * len(public(nn.Parameter))
    assert {name for name in refused if not name.endswith("_")} <= {"module_load", "as_subclass"}


def assert_same_result(actual, expected, name):
    if isinstance(expected, tuple) and expected and isinstance(expected[0], torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_same_result(*pair, name)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        actual, expected = (torch.tensor(each) for each in (actual, expected))
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=name)
    else:
        assert actual == expected, name


def test_the_storage_of_a_frozen_weight_crashes_nothing():
    weight = twins()[0][1].weight
    assert weight.untyped_storage().nbytes() == 0
    assert torch.equal(torch.from_dlpack(weight), weight)
    with torch.inference_mode():
        assert torch.equal(weight.T[1], weight.detach()[:, 1])


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
def test_a_shared_model_reaches_a_worker_whole(precision):
    model = twins(precision)[0]
    expected = model(TOKENS)
    received = pickle.loads(ForkingPickler.dumps(model.share_memory()))
    assert all(each.is_shared() for each in model.parameters())
    for each in (model, received):
        with with_packed_weights(precision=precision):
            assert_same_bits(each(TOKENS), expected)


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_cast_works_even_once_compiled(precision, dtype, compile_model):
    model = twins(precision)[0]
    expected, values = compile_model(model)(TOKENS), copy.deepcopy(model.state_dict())
    model.cpu().float().to(dtype)
    assert_same_state(model.state_dict(), {name: it.to(dtype) for name, it in values.items()})
    assert is_frozen(model[1]) == (dtype != torch.float64)
    actual = model(TOKENS)
    assert actual.dtype == dtype
    assert (actual - expected).abs().max() < 0.03 * expected.abs().max()


def test_a_cast_there_and_back_keeps_the_integers():
    model = twins("int8")[0]
    before = model[1].weight.clone()
    model[1].weight.data = model[1].weight.data.bfloat16()
    assert_same_bits(model.float()[1].weight.clone(), before)


def test_a_move_to_another_memory_format_or_to_meta():
    plain, input = randomised(nn.Conv2d(4, 6, 3)), torch.randn(2, 4, 5, 5)
    layer = frozen(copy.deepcopy(plain))
    for each in (layer, plain):
        each.to(memory_format=torch.channels_last)
    with with_packed_weights():
        actual = layer(input)
    assert_same(actual, plain(input))
    assert (actual.stride(), is_frozen(layer)) == (plain(input).stride(), True)
    assert layer.to("meta").weight.is_meta


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reach", [lambda it: it, lambda it: it.data, lambda it: it.view(-1)[1:]])
def test_a_moving_average_over_the_state_is_refused_at_its_first_value(mode, reach):
    model, plain = twins()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with mode():
            for value in each.state_dict().values():
                with pytest.raises(RuntimeError, match="restore"):
                    reach(value).mul_(0.9)
        assert_same_state(each.state_dict(), plain.state_dict())


def test_the_state_is_saved_copied_and_loaded_as_ordinary_tensors():
    model, plain = twins()
    state, file = model.state_dict(), io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    for stored in (
        torch.load(file),
        copy.deepcopy(state),
        safetensors.torch.load(safetensors.torch.save(state)),
    ):
        assert {type(value) for value in stored.values()} == {torch.Tensor}
        assert_same_state(stored, plain.state_dict())
    for assign in (False, True):
        other = twins()[1]
        other.load_state_dict(state, assign=assign)
        assert {(type(it), it.requires_grad) for it in other.parameters()} == {(nn.Parameter, True)}
        assert_same_state(other.state_dict(), plain.state_dict())


def test_other_code_takes_the_values_of_a_frozen_weight(compile_model):
    (model, plain), other = twins(), nn.Linear(8, 8)
    other.weight.data = model[1].weight.data
    other.weight.mul_(2)
    assert torch.equal(other.weight, 2 * model[1].weight)
    assert f"{model[1].weight[0, 0]:.3f}" == f"{plain[1].weight[0, 0]:.3f}"
    assert torch.equal(compile_model(lambda: model[1].weight.data * 2)(), other.weight)


def test_a_pruned_layer_is_saved_and_restored():
    model, plain = twins()
    for each in (model, plain):
        prune.l1_unstructured(each[1], "weight", 0.5)
    assert_same(model(TOKENS), plain(TOKENS))
    stored = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert_same_state(stored, plain.state_dict())
    assert type(primcache.restore(model)[1].weight_orig) is nn.Parameter


def test_a_layer_that_is_parametrized_after_freezing_is_saved():
    model, plain = twins()
    for each in (model, plain):
        nn.utils.parametrize.register_parametrization(each[1], "weight", nn.Tanh())
    assert_same(model(TOKENS), plain(TOKENS))
    stored = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert_same_state(stored, plain.state_dict())


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 8), lambda: nn.Conv1d(8, 32, 3)])
def test_weight_norm_after_freezing_has_its_gain(make, norm):
    plain, input = randomised(make()), torch.randn(2, 8, 8)
    model = frozen(copy.deepcopy(plain))
    for each in (model, plain):
        for name, gain in norm(each).named_parameters():
            if name.endswith(("_g", "original0")):
                gain.mul_(2)
    assert_same(model(input), plain(input))
    assert_same(frozen(model)(input), plain(input))


def test_to_empty_thaws_whatever_the_new_memory_happens_to_hold():
    layer = nn.Linear(8, 8, bias=False)
    layer.weight.fill_(1)
    frozen(layer)
    assert torch.empty_like(layer.weight).isnan().all()
    assert not is_frozen(layer.to_empty(device="cpu"))


def test_a_parameter_keeps_its_identity_hooks_and_attributes():
    model, seen = twins()[1], []
    weight, optimizer = model[1].weight, torch.optim.SGD(model.parameters(), lr=1)
    weight.note, before = "mine", weight.clone()
    weight.register_hook(seen.append)
    with torch.enable_grad():
        graph = model(TOKENS)
    assert frozen(model)[1].weight is weight
    with pytest.raises(RuntimeError, match="restore"):
        weight.zero_()
    assert primcache.restore(model)[1].weight is weight
    assert (type(weight), vars(weight)) == (nn.Parameter, {"note": "mine"})
    del graph
    with torch.enable_grad():
        model(TOKENS).sum().backward()
    optimizer.step()
    assert_same(weight, before - seen[0])


def test_requires_grad_is_kept_for_restore():
    model = twins()[0]
    model[1].requires_grad_(False)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert [it.weight.requires_grad for it in primcache.restore(each)] == [True, False, True]


def test_a_model_made_under_inference_mode_is_frozen_and_restored():
    with torch.inference_mode():
        model, plain = twins()
        with with_packed_weights():
            assert_same(model(TOKENS), plain(TOKENS))
    assert_same_state(model.state_dict(), plain.state_dict())
    assert_same(primcache.restore(model)(TOKENS), plain(TOKENS))


def with_adapters(base):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["0", "3"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    model.add_adapter("other", copy.deepcopy(config))
    return model.eval()


@pytest.mark.parametrize("order", ["adapters first", "frozen first"])
def test_adapters_are_switched_and_a_merge_changes_nothing(order):
    base, input = randomised(small_models.mlp()), torch.randn(5, 24)
    plain = with_adapters(copy.deepcopy(base))
    model = with_adapters(frozen(base)) if order == "frozen first" else frozen(with_adapters(base))

    def assert_alike():
        with with_packed_weights():
            assert_same(model(input), plain(input))

    with model.disable_adapter(), plain.disable_adapter():
        assert_alike()
    assert_alike()
    for each in (model, plain):
        each.set_adapter("other")
    assert_alike()
    with pytest.raises(RuntimeError, match="restore"):
        model.merge_adapter()
    assert_alike()


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("size", [80, 120])
def test_the_vocabulary_is_resized(is_tied, size):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=1, tie_word_embeddings=is_tied, **sizes
    )
    plain = randomised(transformers.LlamaForCausalLM(config)).eval()
    model = frozen(copy.deepcopy(plain))
    for each in (model, plain):
        torch.manual_seed(1)
        each.resize_token_embeddings(size)
        each.tie_weights()
    with with_packed_weights():
        assert_same(model(TOKENS).logits, plain(TOKENS).logits)
