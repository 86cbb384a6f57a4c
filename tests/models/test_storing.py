"""save_model and load_model."""

import copy
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import architectures
from support.routes import on_default_kernels
from support.stored import TOKENS, Mixed, frozen, on_meta
from torch import nn
from torch.nn.utils import prune

import primcache
from primcache.models import modules
from primcache.models.frozen import FrozenWeight, contents_of
from primcache.models.optimization import options_of

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(model, path, target=None):
    primcache.save_model(model, path)
    return primcache.load_model(on_meta() if target is None else target, path)


def is_mapped_from(tensor, path):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if line.endswith(str(path)))
    return any(int(start, 16) <= tensor.const_data_ptr() < int(end, 16) for start, end in spans)


@pytest.mark.parametrize("exclude", [(), "words", "head", "trans*"])
@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_loaded_model_has_the_saved_ones_bits_and_options(path, dtype, precision, exclude):
    model, target = frozen(dtype, precision=precision, exclude=exclude), on_meta()
    expected = model(TOKENS)
    assert reloaded(model, path, target) is target
    assert torch.equal(target(TOKENS), expected)
    assert torch.equal(model(TOKENS), expected)
    assert options_of(target) == options_of(model)
    assert not any(module.training for module in target.modules())
    assert target.words.weight is target.head.weight
    torch.testing.assert_close(target.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_weights_stay_mapped_and_aligned_on_any_thread_count(path):
    model = reloaded(frozen(), path)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        with on_default_kernels(linears=2):
            model(TOKENS)
    layers = model.head, model.transposed, model.filter
    packed = [contents_of(layer.weight).packed for layer in layers]
    buffers = [data for each in packed for _, data in each._layouts.values()]
    for tensor in (*buffers, model.places.weight, model.positions, model.head.bias):
        assert is_mapped_from(tensor, path)
        assert tensor.const_data_ptr() % 64 == 0


def test_the_file_is_safetensors_with_a_tied_weight_once(path):
    primcache.save_model(frozen(precision="int8"), path)
    stored = safetensors.torch.load_file(path)
    assert "head.weight" not in stored
    assert stored["words.weight"].dtype == torch.uint8
    assert torch.equal(stored["positions"], torch.arange(9))


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
def test_a_file_opens_on_other_kernels(path, precision):
    model = frozen(precision=precision)
    expected = model(TOKENS)
    primcache.save_model(model, path)
    for settings in ({"max_isa": "portable"}, {"max_isa": None, "route": "onednn"}):
        primcache.configure(**settings)
        other = primcache.load_model(on_meta(), path)
        torch.testing.assert_close(other(TOKENS), expected, rtol=0, atol=0.3 if precision else 1e-3)
        primcache.save_model(other, path.with_name("again"))
        assert path.with_name("again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_file_of_format_1_opens(precision):
    model = primcache.load_model(on_meta(), DATA / f"stored_{precision}_format_1.safetensors")
    expected = safetensors.torch.load_file(DATA / "stored_results_format_1.safetensors")
    assert options_of(model)["precision"] == (None if precision == "float32" else precision)
    # In int8, another processor's last bits may tip the rounding of an input.
    bound = 0.1 if precision == "int8" else 1e-3
    torch.testing.assert_close(model(TOKENS), expected[precision], rtol=0, atol=bound)


@pytest.mark.parametrize("kind", ["bert", "llama", "gpt2", "t5"])
def test_a_transformers_model_is_filled_on_the_meta_device(path, kind):
    model = architectures.build(kind)
    batch = architectures.batch_for(model)
    primcache.optimize(model, precision="int8", freeze=True, skip_padding=True)
    loaded = reloaded(model, path, on_meta(type(model), copy.deepcopy(model.config)))
    assert options_of(loaded) == options_of(model)
    with primcache.record() as recording:
        assert torch.equal(loaded(**batch).logits, model(**batch).logits)
    assert any("int8" in event.impl for event in recording.events)
    assert not any(event.pack_ms for event in recording.events if event.impl == "primcache:int8")


@pytest.mark.heavy
def test_a_compiled_model_is_loaded_compiled(path):
    model = architectures.build("llama", tie_word_embeddings=True)
    primcache.optimize(model, precision="int8", freeze=True, compile=True)
    expected = model(TOKENS).logits
    loaded = reloaded(model, path, on_meta(type(model), copy.deepcopy(model.config)))
    assert options_of(loaded) == options_of(model)
    assert options_of(loaded)["compile"]
    assert torch.equal(loaded(TOKENS).logits, expected)
    # A model that has run its programs takes other weights too.
    other = architectures.build("llama", tie_word_embeddings=True)
    other.model.layers[0].mlp.up_proj.weight.neg_()
    primcache.optimize(other, precision="int8", freeze=True, compile=True)
    assert torch.equal(reloaded(other, path, loaded)(TOKENS).logits, other(TOKENS).logits)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.ConvTranspose1d(16, 32, 4, 2, groups=2),
        lambda: nn.utils.weight_norm(nn.Conv1d(16, 32, 3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 32, 3)),
        lambda: prune.identity(nn.Linear(16, 16), "weight"),
        lambda: nn.LSTM(16, 16, 2),
        lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    ],
)
@pytest.mark.parametrize("is_alone", [False, True])
def test_each_kind_of_layer_keeps_its_bits(path, make, precision, is_alone):
    """Alone, most have no weight that freezing releases."""

    def whole():
        return make() if is_alone else nn.Sequential(nn.Linear(16, 16), make())

    model = primcache.optimize(whole().eval(), precision=precision, freeze=True)
    loaded, input = reloaded(model, path, on_meta(whole)), torch.randn(2, 16, 16)
    torch.testing.assert_close(loaded(input), model(input), rtol=0, atol=0)


def test_loading_marks_the_same_modules_as_frozen(path):
    def marked(model):
        return [getattr(it, "_primcache_is_frozen", False) for it in model.modules()]

    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))

    model = primcache.optimize(make(), freeze=True)
    assert marked(reloaded(model, path, on_meta(make))) == marked(model) == [False, True, False]


def test_a_model_with_no_weight_to_release_can_be_thawed_too():
    model = primcache.optimize(nn.GRU(4, 4), freeze=True)
    assert options_of(model)["freeze"]
    assert not options_of(primcache.optimize(model))["freeze"]


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_tied_table_is_stored_without_its_head(path, precision):
    def headless(model):
        model.head = nn.Identity()
        return model

    model = headless(frozen(precision=precision))
    assert torch.equal(reloaded(model, path, headless(on_meta()))(TOKENS), model(TOKENS))


def test_a_module_without_layers_stays_excluded_from_compiling(path):
    def make():
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)) for _ in range(2))
        return nn.Sequential(*blocks)

    model = primcache.optimize(make(), freeze=True, compile=True, exclude="0.1")
    loaded = reloaded(model, path, on_meta(make))
    assert [*map(modules.is_block, loaded)] == [*map(modules.is_block, model)] == [False, True]


def test_layouts_and_special_values_are_kept(path):
    def make():
        model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ConvTranspose2d(32, 3, 2))
        model.register_buffer("nothing", torch.ones(0, 3))
        model.register_buffer("repeated", torch.tensor(True).expand(2, 3))
        model.register_buffer("conjugate", torch.tensor([1 + 2j]).conj())
        return model

    model, image = make().to(memory_format=torch.channels_last), torch.randn(1, 3, 5, 5)
    model[0].weight[0, 0, 0, 0] = torch.inf
    loaded = reloaded(primcache.optimize(model, freeze=True), path, on_meta(make))
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(loaded[0](image), model[0](image), **exactly, check_stride=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), **exactly)
    assert [it.stride() for it in loaded.parameters()] == [it.stride() for it in model.parameters()]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_a_running_model_takes_a_file_of_another_precision(path, mode):
    model, running = frozen(), frozen(precision="int8")
    running(TOKENS)
    primcache.save_model(model, path)
    with mode():
        primcache.load_model(running, path)
    assert torch.equal(running(TOKENS), model(TOKENS))
    assert all(it.requires_grad for it in primcache.restore(running).parameters())


def test_neither_a_save_nor_a_write_alters_a_mapped_file(path):
    first = reloaded(frozen(), path)
    expected, content = first(TOKENS), path.read_bytes()
    primcache.load_model(on_meta(), path).places.weight.zero_()
    assert path.read_bytes() == content
    second = reloaded(frozen(), path)
    assert torch.equal(first(TOKENS), expected)
    assert not torch.equal(second(TOKENS), expected)
    assert torch.equal(reloaded(first, path)(TOKENS), expected)


def test_a_failed_save_leaves_the_earlier_file_and_no_other(path, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space left"):
        primcache.save_model(frozen(), path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["earlier"]


def test_a_save_names_the_users_path_and_never_opens_a_private_file_to_others(path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="nowhere/model'"):
        primcache.save_model(frozen(), path.parent / "nowhere" / "model")
    path.touch(0o600)
    modes = []
    monkeypatch.setattr(os, "fsync", lambda file: modes.append(os.fstat(file).st_mode & 0o777))
    primcache.save_model(frozen(), path)
    assert modes == [path.stat().st_mode & 0o777] == [0o600]


def resident_bytes(path):
    entries = Path("/proc/self/smaps").read_text().split(f"{path}\n")[1:]
    return sum(int(entry.partition("Rss:")[2].split()[0]) for entry in entries) << 10


@pytest.mark.parametrize("is_cached", [True, False])
def test_only_the_rows_in_use_are_resident(path, is_cached):
    """Linux would cache the table in pieces of megabytes, and map a whole one for each row."""

    def make():
        return nn.Sequential(nn.Embedding(4096, 1024), nn.Linear(1024, 1))

    primcache.save_model(primcache.optimize(make(), freeze=True), path)
    if not is_cached:
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    model = primcache.load_model(on_meta(make), path)
    model(torch.arange(0, 4096, 256))
    assert 0 < resident_bytes(path) < model[0].weight.nbytes / 4


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return 3


def with_a_sparse_buffer():
    model = frozen()
    model.register_buffer("graph", torch.eye(2).to_sparse())
    return model


def at_two_precisions():
    model = frozen()
    primcache.optimize(model.transposed, precision="int8", freeze=True)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Mixed, "freeze=True, got a plain one"),
        (lambda: primcache.optimize(Mixed()), "got one that is not frozen"),
        (lambda: primcache.restore(frozen()), "got a plain one"),
        (lambda: primcache.optimize(WithExtraState(2, 2), freeze=True), "'_extra_state'"),
        (with_a_sparse_buffer, "plain CPU tensor as 'graph'"),
        (at_two_precisions, "'int8' throughout, got None in 'filter'"),
    ],
)
def test_what_a_file_could_not_give_back_is_not_saved(path, make, message):
    with pytest.raises(ValueError, match=message):
        primcache.save_model(make(), path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("places", nn.Embedding(8, 24), r"shape \(8, 24\) for 'places.weight', got \(9, 24\)"),
        ("more", nn.Linear(2, 2), "'more.weight' in the file"),
        ("norm", nn.Identity(), "got 'norm.weight' too"),
        ("more", nn.ReLU(), "class ReLU for the module 'more', got none"),
        ("filter", nn.Conv1d(24, 32, 3, 2, 1), r"stride \[2\] for the module 'filter', got \[1\]"),
        ("positions", torch.ones(9), "torch.float32 for 'positions', got int64"),
        ("scale", torch.ones(1, device="meta"), "the attribute 'scale'"),
        ("scales", [torch.ones(1, device="meta")], "the attribute 'scales'"),
        ("head", nn.LazyLinear(37), "lazy modules have run"),
    ],
)
def test_another_architecture_is_refused_with_the_first_difference(path, name, value, message):
    target = Mixed()
    setattr(target, name, value)
    before = [*map(id, target.parameters())], [*map(type, target.modules())]
    with pytest.raises(ValueError, match=message):
        reloaded(frozen(), path, target)
    assert ([*map(id, target.parameters())], [*map(type, target.modules())]) == before
    assert target.training
    assert FrozenWeight not in map(type, target.parameters())


@pytest.mark.parametrize(
    ("kind", "arguments", "setting"),
    [
        (nn.Softmax, (), {"dim": 1}),
        (nn.LSTM, (4, 4), {"batch_first": True}),
        (nn.RNN, (4, 4), {"nonlinearity": "relu"}),
        (nn.TransformerEncoderLayer, (4, 2, 4), {"norm_first": True}),
        (nn.TransformerEncoderLayer, (4, 2, 4), {"activation": "gelu"}),
        (nn.Upsample, (8,), {"mode": "linear"}),
        (nn.MaxPool1d, (2,), {"ceil_mode": True}),
        (nn.RMSNorm, (4,), {"eps": 0.5}),
    ],
)
def test_a_setting_that_changes_no_shape_is_another_architecture(path, kind, arguments, setting):
    model = primcache.optimize(nn.Sequential(nn.Linear(4, 4), kind(*arguments)), freeze=True)
    with pytest.raises(ValueError, match=r"expected the model's .* for the module '1'"):
        reloaded(model, path, nn.Sequential(nn.Linear(4, 4), kind(*arguments, **setting)))


def test_a_configuration_may_differ_only_in_what_changes_no_result(path):
    model = primcache.optimize(architectures.build("mistral"), freeze=True)
    other = architectures.build("mistral", attention_dropout=0.5, use_cache=False)
    assert torch.equal(reloaded(model, path, other)(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(ValueError, match=r"config\.sliding_window null for the module '', got 5"):
        reloaded(model, path, architectures.build("mistral", sliding_window=None))
