"""``precision=`` and 16-bit models, under both entry points."""

import copy
import pickle

import pytest
import torch
from support import small_models
from support.comparison import assert_same_bits
from support.routes import has, int8_kernel
from support.small_models import assert_same
from torch import nn

import primcache

every_precision = pytest.mark.parametrize("precision", ["bfloat16", "int8"])
KERNELS = {"bfloat16": "primcache:16-bit", "int8": int8_kernel()}


def compiled(model, precision=None, backend="primcache"):
    options = precision and {"precision": precision}
    return torch.compile(model, backend=backend, dynamic=True, fullgraph=True, options=options)


@pytest.fixture(params=["optimize", "backend", "both"])
def lowered(request):
    def both(model, precision):
        return compiled(primcache.optimize(model, precision=precision))

    def optimized(model, precision):
        return primcache.optimize(model, precision=precision)

    return {"optimize": optimized, "backend": compiled, "both": both}[request.param]


def cosine(first, second):
    return torch.cosine_similarity(first.double().flatten(), second.double().flatten(), 0).item()


def kernels_of(recording, op):
    return {event.impl for event in recording.events if event.op == op}


@every_precision
@pytest.mark.parametrize("make", [small_models.bert, small_models.gpt2])
@torch.no_grad()
def test_every_linear_layer_takes_it_and_a_new_length_builds_nothing(lowered, precision, make):
    model, inputs = make(), [torch.randint(99, (2, length)) for length in (7, 12, 30)]
    expected = [model(tokens)[0] for tokens in inputs]
    fast = lowered(model, precision)
    with primcache.record() as recording:
        for tokens, plain in zip(inputs, expected, strict=True):
            actual = fast(tokens)[0]
            assert actual.dtype == torch.float32
            assert 0.99 < cosine(actual, plain) < 1 - 1e-12
    assert kernels_of(recording, "linear") == {KERNELS[precision]}
    builds = any(event.create_ms for event in recording.events if event.op == "linear")
    assert not builds or KERNELS[precision].endswith("onednn")  # which has a fixed set to build
    assert {it.precision for it in primcache.explain(model).layers if it.nbytes} == {precision}


@every_precision
@torch.no_grad()
def test_convolutions_take_bfloat16_and_keep_their_dtype_under_int8(lowered, precision):
    model, input = small_models.Residual(), torch.randn(2, 8, 6, 6)
    expected = model(input)
    with primcache.record() as recording:
        actual = lowered(model, precision)(input)
    kernels = kernels_of(recording, "conv2d")
    if precision == "int8":
        assert_same(actual, expected)
        assert "primcache:widened" not in kernels
    else:
        assert 0.9999 < cosine(actual, expected) < 1 - 1e-12
        assert kernels in ({"primcache:product"}, {"primcache:widened"})  # by the processor


def test_explain_gives_each_layers_precision_and_bytes():
    model = nn.ModuleDict({"a": nn.Linear(256, 256), "b": nn.Linear(4, 4), "c": nn.Conv1d(4, 4, 3)})
    primcache.optimize(model, precision="int8", exclude=["b"])
    with torch.no_grad():
        model["a"](torch.randn(2, 256))
    text = primcache.explain(model)
    a, b, c = text.layers
    assert (a.name, a.kind, a.taken, a.precision) == ("a", "Linear", True, "int8")
    assert 256 * 256 <= a.nbytes < 0.3 * 4 * 256 * 256
    assert (b.taken, b.precision, c.taken, c.precision) == (False, None, True, None)
    assert "keep their dtype" in c.reason
    assert f"int8     {a.nbytes:,} bytes packed" in text.splitlines()[1]


@every_precision
def test_a_call_that_needs_gradients_uses_the_plain_weights(lowered, precision):
    model, input = small_models.mlp(), torch.randn(5, 24)
    expected = torch.autograd.grad(model(input).square().sum(), model.parameters())
    actual = torch.autograd.grad(
        lowered(model, precision)(input).square().sum(), model.parameters()
    )
    for ours, eagers in zip(actual, expected, strict=True):
        assert_same(ours, eagers)


@every_precision
@torch.no_grad()
def test_follows_a_write_to_the_weights(lowered, precision):
    model, input = small_models.mlp(), torch.randn(5, 24)
    fast = lowered(model, precision)
    before = fast(input) - model[3].bias
    model[3].weight.data.neg_()
    assert cosine(fast(input) - model[3].bias, before) < -0.999


@pytest.mark.parametrize("backend", ["primcache", "aot_eager"])
@torch.no_grad()
def test_compiling_an_optimised_model_shares_its_packed_weights(backend):
    model, tokens = (
        primcache.optimize(small_models.bert(), precision="int8"),
        torch.randint(99, (1, 9)),
    )
    expected, before = model(tokens)[0], primcache.explain(model).layers
    with primcache.record() as recording:
        assert cosine(compiled(model, backend=backend)(tokens)[0], expected) > 0.99999
    assert kernels_of(recording, "linear") == {KERNELS["int8"]}
    after = primcache.explain(model).layers
    assert [(it.precision, it.nbytes) for it in after] == [
        (it.precision, it.nbytes) for it in before
    ]


@every_precision
@torch.no_grad()
def test_a_copy_keeps_it_and_another_call_changes_it(precision):
    model, input = small_models.mlp(), torch.randn(5, 24)
    plain, expected = model(input), primcache.optimize(model, precision=precision)(input)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(twin(input), expected)
    assert_same(primcache.optimize(model)(input), plain)
    assert [layer.precision for layer in primcache.explain(model).layers] == [None] * 4


@pytest.mark.parametrize("precision", ["int4", "float32", torch.int8, 8, ["int8"]])
def test_a_bad_precision_changes_nothing(precision):
    model = small_models.mlp()
    with pytest.raises(ValueError, match="precision must be None, 'bfloat16' or 'int8', got"):
        primcache.optimize(model, precision=precision, freeze=True)
    assert (type(model[0]), type(model[0].weight)) == (nn.Linear, nn.Parameter)
    with pytest.raises(Exception, match="precision must be"):  # Dynamo wraps a backend's error
        compiled(model, precision)(torch.randn(5, 24))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("make", "make_input"),
    [
        (small_models.bert, lambda dtype: torch.randint(99, (2, 9))),
        (small_models.resnet, lambda dtype: torch.randn(1, 3, 40, 40).to(dtype)),
    ],
)
@torch.no_grad()
def test_a_16_bit_model_runs_on_any_processor_with_16_bit_weights(
    accelerate, make, make_input, dtype
):
    model, input = make().to(dtype), make_input(dtype)
    exact = copy.deepcopy(model).double()(input.double() if input.is_floating_point() else input)[0]
    eager = model(input)[0]
    with primcache.record() as recording:
        actual = accelerate(model)(input)[0]
    assert actual.dtype == dtype
    assert (actual - exact).norm() <= 1.5 * (eager - exact).norm()
    assert {event.reason for event in recording.events if not event.impl} == set()
    assert len(recording.events) > 10
    plain = sum(each.nbytes for each in model.parameters() if each.dim() > 1)
    assert 0 < sum(layer.nbytes for layer in primcache.explain(model).layers) < 1.5 * plain


@pytest.mark.parametrize("precision", [None, "int8"])
@torch.no_grad()
def test_autocast_runs_on_any_processor(lowered, precision):
    model, input = small_models.mlp(), torch.randn(5, 24)
    expected, fast = model(input), lowered(model, precision)
    with torch.autocast("cpu"), primcache.record() as recording:
        actual = fast(input)
    assert actual.dtype == torch.bfloat16
    assert cosine(actual, expected) > 0.999
    assert all(event.impl for event in recording.events)
    if precision or not has("AMX"):
        assert kernels_of(recording, "linear") == {KERNELS[precision or "bfloat16"]}
