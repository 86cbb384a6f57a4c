"""``optimize(freeze=True)``: one copy of the weights, which takes no write and no gradient."""

import copy
import gc
import io
import itertools
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from support import small_models
from support.comparison import assert_same_bits
from support.processes import run_python
from support.small_models import assert_same
from support.weights import randomised
from torch import nn

import primcache
from primcache.models.frozen import FrozenWeight

PRECISIONS = [None, "bfloat16", "int8"]
every_precision = pytest.mark.parametrize("precision", PRECISIONS)


def mixed():
    convolutions = (
        nn.Conv2d(3, 64, 3, padding=1),
        nn.Conv2d(64, 64, 3),
        nn.Conv2d(64, 8, 1, bias=False),
    )
    layers = *convolutions, nn.Flatten(), nn.Linear(72, 70), nn.LayerNorm(70)
    return randomised(nn.Sequential(*layers)).eval()


def images():
    return torch.randn(2, 3, 5, 5)


def frozen(model, precision=None):
    return primcache.optimize(model, precision=precision, freeze=True)


@every_precision
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_computes_what_the_unfrozen_model_does_without_its_plain_weights(precision, dtype):
    model, input = mixed().to(dtype), images().to(dtype)
    twin = primcache.optimize(copy.deepcopy(model), precision=precision)
    storages = [weakref.ref(model[index].weight.untyped_storage()) for index in (0, 1, 2, 4)]
    frozen(model, precision)
    assert [storage() for storage in storages] == [None] * 4
    assert all(
        layer.nbytes for layer in primcache.explain(model).layers if "frozen" in layer.reason
    )
    for threads in (2, 1):
        torch.set_num_threads(threads)
        for given in (input, input.contiguous(memory_format=torch.channels_last)):
            with primcache.record() as recording:
                assert_same_bits(model(given), twin(given))
            assert all(event.impl for event in recording.events)


@every_precision
def test_the_weight_keeps_its_shape_dtype_and_values(precision):
    model = small_models.gpt2()
    plain = copy.deepcopy(model.state_dict())
    layer = frozen(model, precision).transformer.h[0].mlp.c_fc
    before = plain["transformer.h.0.mlp.c_fc.weight"]
    assert isinstance(layer.weight, nn.Parameter)
    assert (layer.weight.shape, layer.weight.dtype) == (before.shape, before.dtype)
    expected = primcache.pack(before.T, precision=precision).unpack().T
    for values in (layer.weight, layer.weight.data, layer.weight.T.T, layer.state_dict()["weight"]):
        assert torch.equal(values, expected)
    assert layer.weight[1].tolist() == layer.weight.numpy()[1].tolist() == expected[1].tolist()
    assert list(model.state_dict()) == list(plain)
    assert b"primcache" not in pickle.dumps(model.state_dict())


def set_item(layer):
    layer.weight[0, 0] = 1


def set_data(layer):
    layer.weight.data = torch.zeros(layer.weight.shape)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.detach().T[1:].zero_(),
        lambda layer: layer.weight.chunk(2)[1].zero_(),
        lambda layer: torch.add(layer.weight, 1, out=layer.weight),
        lambda layer: torch._foreach_add_([layer.weight], 1),
        lambda layer: primcache.relu_(layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.state_dict()["weight"].data[1].zero_(),
        set_item,
        set_data,
    ],
)
def test_a_write_is_refused(attempt):
    layer = nn.Linear(6, 4)
    before = copy.deepcopy(layer.state_dict())
    frozen(layer)
    with torch.no_grad(), pytest.raises(RuntimeError, match="restore"):
        attempt(layer)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_loading_is_refused_before_any_other_parameter_changes():
    model = frozen(nn.Sequential(nn.LayerNorm(6), nn.Sequential(nn.Linear(6, 4))))
    before = copy.deepcopy(model.state_dict())
    doubled = {name: value * 2 + 1 for name, value in before.items()}
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match="restore"):
            each.load_state_dict(doubled)
        torch.testing.assert_close(each.state_dict(), before, rtol=0, atol=0)
    primcache.restore(model).load_state_dict(doubled)
    torch.testing.assert_close(model.state_dict(), doubled, rtol=0, atol=0)
    assert b"primcache" not in pickle.dumps(model)


@pytest.mark.parametrize("make", [lambda it: it, lambda it: torch.compile(it, backend="primcache")])
def test_a_gradient_is_refused(make):
    model = frozen(small_models.mlp())
    with pytest.raises(RuntimeError, match="restore"):
        make(model)(torch.randn(3, 24)).sum().backward()
    assert all(each.grad is None for each in model.parameters())


@every_precision
def test_restore_gives_ordinary_parameters(precision):
    model = mixed().to(memory_format=torch.channels_last)
    model[1].weight.requires_grad_(False)
    original = copy.deepcopy(model)
    with torch.no_grad():
        frozen(model, precision)(images())
    values = model.state_dict()
    primcache.restore(model)
    for (name, now), before in zip(model.named_parameters(), original.parameters(), strict=True):
        assert (type(now), now.requires_grad) == (nn.Parameter, before.requires_grad)
        assert now.stride() == before.stride() or now.shape[2:] == (1, 1)
        assert_same_bits(now, values[name] if precision else before)
    model(images()).sum().backward()
    assert model[0].weight.grad is not None


def test_weights_that_another_module_needs_stay_and_ties_last():
    model = small_models.gpt2()
    first, second = (block.mlp.c_fc for block in model.transformer.h)
    second.weight = first.weight
    viewed = model.transformer.h[0].attn.c_proj
    model.register_buffer("part", viewed.weight.data[1:])
    frozen(model, "int8")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert (type(model.lm_head.weight), type(viewed.weight)) == (FrozenWeight, nn.Parameter)
    assert first.weight is second.weight
    layers = {layer.name: layer for layer in primcache.explain(model).layers}
    assert (layers["lm_head"].precision, layers["lm_head"].nbytes > 0) == ("int8", True)
    assert layers["transformer.h.1.mlp.c_fc"].reason == "frozen"
    primcache.restore(model)
    assert first.weight is second.weight


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@every_precision
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_copy_is_frozen_too_and_gives_the_same_bits(duplicate, precision):
    model, input = frozen(mixed(), precision), images()
    expected, twin = model(input), duplicate(model)
    primcache.restore(model)[4].weight.zero_()
    assert_same_bits(twin(input), expected)
    with pytest.raises(RuntimeError, match="restore"):
        twin[4].weight.zero_()


@torch.no_grad()
def test_a_stored_model_of_format_2_opens():
    """Never regenerate the file: users hold ones like it."""
    stored = Path(__file__).parents[1] / "data" / "optimized_model_format_2.pt"
    models, input, results = torch.load(stored, weights_only=False)
    for model, expected, precision in zip(models, results, ("int8", "bfloat16"), strict=True):
        assert primcache.explain(model).layers[0].precision == precision
        assert_same(model(input), expected)
    assert "skips padding" in primcache.explain(models[1]).layers[0].reason


@every_precision
@torch.no_grad()
def test_save_pretrained_and_generate(precision, tmp_path):
    model, tokens = frozen(small_models.gpt2(), precision), torch.randint(99, (1, 7))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert model.generate(tokens, max_new_tokens=3).shape == (1, 10)


@pytest.mark.parametrize("backend", ["primcache", "aot_eager"])
@every_precision
@torch.no_grad()
def test_a_compiler_shares_the_packed_weights(precision, backend):
    model, input = (
        frozen(mixed(), precision),
        images().contiguous(memory_format=torch.channels_last),
    )
    expected, before = model(input), primcache.explain(model).layers
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with primcache.record() as recording:
        assert_same(compiled(input), expected)
    assert sum(":packed" in event.operands for event in recording.events) == 4
    after = primcache.explain(model).layers
    assert [(it.precision, it.nbytes) for it in after] == [
        (it.precision, it.nbytes) for it in before
    ]


@torch.no_grad()
def test_code_that_reads_the_weight_itself_gets_its_values(compile_model):
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(6, 6)

        def forward(self, input):
            weight = self.layer.weight
            return nn.functional.linear(self.layer(input.to(weight.dtype)), weight.T) + weight[0]

    model, input = Reads(), torch.randn(3, 6)
    expected = model(input)
    frozen(model)
    assert_same(model(input), expected)
    assert_same(compile_model(model)(input), expected)


def products(model):
    reports = (it for it in primcache.explain(model).layers if it.kind == "Linear")
    return [(it.taken, it.precision, "frozen" in it.reason) for it in reports]


@pytest.mark.parametrize("first", PRECISIONS)
@pytest.mark.parametrize("was_frozen", [False, True])
@torch.no_grad()
def test_the_latest_options_hold_unless_freezing_has_rounded_them_away(first, was_frozen):
    plain, input = randomised(small_models.mlp()), torch.randn(3, 24)
    for precision, freeze, exclude in itertools.product(PRECISIONS, (False, True), ((), ("3",))):
        model = primcache.optimize(copy.deepcopy(plain), precision=first, freeze=was_frozen)
        before, reports = model(input), products(model)
        options = {"precision": precision, "freeze": freeze, "exclude": exclude}
        if was_frozen and first and (precision != first or exclude):
            with pytest.raises(ValueError, match=f"precision='{first}'.*got .*restore"):
                primcache.optimize(model, **options)
            assert products(model) == reports
            assert_same_bits(model(input), before)
            continue
        twin = primcache.optimize(copy.deepcopy(plain), **options)
        primcache.optimize(model, **options)
        assert products(model) == products(twin)
        assert products(model)[0] == (True, precision, freeze)
        # Thawed int8 values are rounded afresh.
        if not (was_frozen and first == "int8" and not freeze):
            assert_same_bits(model(input), twin(input))


def test_the_packed_weights_die_with_the_model():
    model = frozen(small_models.mlp())
    packed = weakref.ref(model[0].weight.held._primcache_contents.packed)
    del model
    gc.collect()
    assert packed() is None


@pytest.mark.heavy
def test_resident_memory_and_its_peak():
    finished = run_python("""
        import re, torch, primcache
        from pathlib import Path

        def kilobytes(name):
            return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        torch.set_grad_enabled(False)
        for precision in (None, "bfloat16", "int8"):
            warm = primcache.optimize(torch.nn.Linear(1024, 2048), precision=precision, freeze=True)
            warm(torch.ones(8, 1024))
            empty = kilobytes("VmRSS")
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 2048) for _ in range(16)))
            Path("/proc/self/clear_refs").write_text("5")
            primcache.optimize(model, precision=precision, freeze=True)
            for layer in model:
                layer(torch.ones(8, 1024))
            now, peak = kilobytes("VmRSS") - empty, kilobytes("VmHWM") - empty
            print(now / 8192 / 16, peak / 8192 - 16)
            del model, layer
    """)
    for line, limit in zip(finished.stdout.splitlines(), (1.1, 0.6, 0.35), strict=True):
        held, extra_layers = map(float, line.split())
        assert held <= limit
        assert extra_layers <= 2
