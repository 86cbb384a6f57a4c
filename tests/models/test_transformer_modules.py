"""torch's attention and transformer modules give eager's answer, on each of eager's paths."""

import copy
import functools
import pickle

import pytest
import torch
from support.routes import on_default_kernels
from support.small_models import assert_same, randomised
from torch import nn

import primcache

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore:.*mismatched")

PADDING = torch.arange(5) >= torch.tensor([[5], [3], [1]])
LATER = torch.ones(5, 5, dtype=torch.bool).triu(1)
BIAS = torch.linspace(-1, 1, 6 * 5 * 5).view(6, 5, 5).triu(1)
ALL_OF_ONE = torch.arange(5) >= torch.tensor([[5], [0], [2]])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def operators_of(accelerate, model, *inputs, **options):
    """Also asserts eager's values and strides."""
    expected = randomised(model).eval()(*inputs, **options)
    with on_default_kernels() as recording:
        actual = accelerate(model)(*inputs, **options)
    assert type(actual) is type(expected)
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    for ours, eagers in pairs:
        if eagers is None:
            assert ours is None
        else:
            assert_same(ours, eagers)
            assert ours.stride() == eagers.stride()
    assert all("packed" in it.operands for it in recording.events if it.op == "linear")
    return [event.op.replace("scaled_dot_product_", "") for event in recording.events]


MASKS = {
    "none": (None, None, False),
    "padding": (None, PADDING, False),
    "causal": (LATER, None, True),
    "both": (LATER, PADDING, True),
    "a bias for each head": (BIAS, None, False),
    "a sequence that is all padding": (None, ALL_OF_ONE, False),
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("batch_first", [True, False], ids=["fast path", "slow path"])
def test_an_encoder_layer_with_each_kind_of_mask(accelerate, batch_first, masks):
    options = {"batch_first": batch_first, "norm_first": masks in ("none", "both")}
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", **options)
    input = torch.randn(3, 5, 8) if batch_first else torch.randn(5, 3, 8)
    operators = operators_of(accelerate, layer, input, *MASKS[masks])
    assert [operators.count(it) for it in ("linear", "attention", "layer_norm")] == [4, 1, 2]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("options", "shapes", "masks", "products"),
    [
        ({"batch_first": True}, [(3, 5, 8)], {"key_padding_mask": PADDING}, 2),
        ({"batch_first": True}, [(3, 5, 8)], {"attn_mask": BIAS, "average_attn_weights": False}, 2),
        ({"bias": False}, [(4, 3, 8), (5, 3, 8)], {"key_padding_mask": PADDING}, 4),
        ({"kdim": 6, "vdim": 4}, [(5, 8), (5, 6), (5, 4)], {"key_padding_mask": PADDING[1]}, 4),
    ],
    ids=["fast path", "a bias", "across", "unbatched, of other widths"],
)
def test_attention(accelerate, options, shapes, masks, products, need_weights):
    inputs = [torch.randn(shape) for shape in shapes]
    inputs += inputs[-1:] * (3 - len(inputs))
    module = nn.MultiheadAttention(8, 2, **options)
    operators = operators_of(accelerate, module, *inputs, need_weights=need_weights, **masks)
    assert operators.count("linear") == products
    assert ("attention" in operators) != need_weights


def test_compiled_attention_stays_on_eagers_fast_path():
    """Only that path gives NaN for a sequence that is all padding."""
    module, inputs = nn.MultiheadAttention(8, 2, batch_first=True), [torch.randn(3, 5, 8)] * 3
    options = {"key_padding_mask": ALL_OF_ONE, "need_weights": False}
    accelerate = functools.partial(primcache.optimize, compile=True)
    assert operators_of(accelerate, module, *inputs, **options) == ["linear", "attention", "linear"]
    assert "with torch" in primcache.explain(module)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "shapes", "masks"),
    [
        (nn.TransformerEncoderLayer, {"batch_first": True}, [(3, 5, 8)], {"src_mask": LATER}),
        (nn.TransformerEncoderLayer, {}, [(5, 3, 8)], {"src_mask": BIAS}),
        (nn.MultiheadAttention, {}, [(5, 3, 8)] * 3, {"attn_mask": BIAS}),
    ],
    ids=["fast path", "slow path", "with weights"],
)
def test_autocast_gives_eagers_dtypes(kind, options, shapes, masks, freeze):
    model, inputs = randomised(kind(8, 2, **options)).eval(), [*map(torch.randn, shapes)]
    fast = primcache.optimize(copy.deepcopy(model), freeze=freeze)
    exact = model(*inputs, **masks)
    with torch.autocast("cpu"), primcache.record() as recording:
        results = [each(*inputs, **masks) for each in (fast, model)] + [exact]
    assert sum(event.op == "linear" for event in recording.events) == 4
    parts = [it if type(it) is tuple else (it,) for it in results]
    for ours, eagers, wanted in zip(*parts, strict=True):
        assert ours.dtype == eagers.dtype
        assert (ours - wanted).abs().max() <= 3 * (eagers - wanted).abs().max()


def test_keys_of_the_wrong_width_get_torchs_error():
    module, input = nn.MultiheadAttention(8, 2, kdim=6).eval(), torch.randn(5, 3, 8)
    with pytest.raises(AssertionError, match="expecting key weights shape"):
        primcache.optimize(module)(input, input, input)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    return randomised(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))).eval()


def test_an_encoder_skips_padding_as_eager_does():
    model, input = encoder(), torch.randn(3, 5, 8)
    with primcache.record() as recording:
        operators_of(primcache.optimize, model, input, src_key_padding_mask=ALL_OF_ONE)
    assert recording.events[0].operands.startswith("input:float32:1x7x8")


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = encoder()

    def forward(self, input):
        return self.encoder(input, src_key_padding_mask=PADDING)


def test_so_does_one_inside_a_block():
    accelerate = functools.partial(primcache.optimize, compile=True)
    operators_of(accelerate, nn.Sequential(Stage(), Stage()), torch.randn(3, 5, 8))


def test_a_compiled_layer_has_eagers_dtype_under_autocast():
    layer, input = primcache.optimize(encoder().layers[0], compile=True), torch.randn(3, 5, 8)
    with torch.autocast("cpu"), primcache.record() as recording:
        assert layer(input).dtype == encoder().layers[0](input).dtype
    assert sum(event.op == "linear" for event in recording.events) == 4


def test_a_decoder_layer(accelerate):
    layer, inputs = (
        nn.TransformerDecoderLayer(8, 2, 12),
        (torch.randn(4, 3, 8), torch.randn(5, 3, 8)),
    )
    operators = operators_of(accelerate, layer, *inputs, memory_key_padding_mask=PADDING)
    assert [operators.count(it) for it in ("linear", "attention")] == [8, 2]


def test_a_compiled_encoder_is_one_run_at_every_length(compile_model, crossings):
    model = encoder()
    compiled = compile_model(model)
    for length in (5, 9):
        input = torch.randn(3, length, 8)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            assert_same(compiled(input), model(input))
    assert crossings == [2 * 7 + 1] * 2


@pytest.mark.parametrize("freeze", [False, True])
def test_the_precision_holds_in_a_copy_and_when_compiled(compile_model, freeze):
    model, input = encoder(), torch.randn(3, 5, 8)
    expected = model(input)
    primcache.optimize(model, precision="int8", freeze=freeze)
    for each in (model, pickle.loads(pickle.dumps(model)), compile_model(model)):
        with primcache.record() as recording:
            assert (each(input) - expected).abs().max() < 0.1
        assert [it.impl for it in recording.events if it.op == "linear"] == ["primcache:int8"] * 8


def test_a_layer_with_an_excluded_part_stays_with_torch(compile_model):
    model, input = encoder(), torch.randn(3, 5, 8)
    expected = model(input)
    primcache.optimize(model, exclude="layers.0.linear2")
    left = [it.name for it in primcache.explain(model).layers if "fused fast path" in it.reason]
    assert "layers.0.linear1" in left
    assert "layers.1.linear1" not in left
    for each in (model, compile_model(model)):
        with on_default_kernels(linears=4):
            assert_same(each(input), expected)


def test_gradients_and_a_later_write_are_eagers():
    model, input = encoder(), torch.randn(3, 5, 8)
    eager, _ = copy.deepcopy(model), primcache.optimize(model)(input)
    for each in (model, eager):
        with torch.enable_grad():
            each(input)[..., 0].sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    with on_default_kernels(linears=8):
        assert_same(model(input), eager(input))


@pytest.mark.parametrize(
    "masks", [{"attn_mask": LATER[:4]}, {"key_padding_mask": PADDING[:1]}, {"is_causal": True}]
)
def test_an_invalid_call_gets_torchs_error(masks):
    module, inputs = nn.MultiheadAttention(8, 2).eval(), [torch.randn(5, 3, 8)] * 3
    with pytest.raises((RuntimeError, AssertionError)) as eagers:
        module(*inputs, **masks)
    with pytest.raises(eagers.type) as ours:
        primcache.optimize(module)(*inputs, **masks)
    assert str(ours.value) == str(eagers.value)
