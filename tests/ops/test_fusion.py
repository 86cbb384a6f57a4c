import math
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from support import dense
from support.comparison import assert_matches, in_float64
from support.dense import ACTIVATIONS, SPECIALS, assert_product, by_torch, weight_for
from support.outcomes import assert_ran_in_onednn
from support.routes import on_default_kernels
from torch import nn

import primcache


@contextmanager
def in_onednn_by_default(calls=1):
    """Outside a model, float32 products are oneDNN's on every processor."""
    with primcache.record() as recording:
        yield recording
    assert len(recording.events) == calls
    for event in recording.events:
        assert_ran_in_onednn(event)


# Each reaches another kernel, with its own way of applying an activation.
LAYERS = {
    "linear": ("linear", (5, 16), (24, 16), {}),
    "one row": ("linear", (1, 16), (24, 16), {}),
    "3x3": ("conv2d", (1, 16, 5, 5), (24, 16, 3, 3), {"padding": 1}),
    "1x1": ("conv2d", (1, 16, 3, 3), (24, 16, 1, 1), {}),
    "depthwise": ("conv2d", (1, 24, 5, 5), (24, 1, 3, 3), {"groups": 24}),
    "far padding": ("conv2d", (1, 6, 1, 9), (24, 3, 1, 4), {"groups": 2, "padding": (0, 9)}),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_special_values_survive_a_fused_activation(activation, layer, packed):
    name, input_shape, weight_shape, options = LAYERS[layer]
    input, weight = torch.randn(input_shape), torch.randn(weight_shape) / 8
    options = {**options, "activation": activation}
    given = weight_for(packed, weight)
    for special in SPECIALS:
        bias = torch.randn(24)
        bias[[3, 23]] = special
        with primcache.record() as recording:
            result = getattr(primcache, name)(input, given, bias, **options)
        assert recording.events[0].reason == "reference-kernel" or recording.events[0].impl
        eager = by_torch(name, input, weight, bias, **options)
        exact = by_torch(name, *map(in_float64, (input, weight, bias)), **options)
        assert_matches(result, eager, exact)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 300])
@pytest.mark.parametrize("destination", ["input", "residual", "both"])
def test_out_may_be_the_input_or_the_residual(destination, rows, packed):
    input, weight, residual = torch.randn(rows, 48), torch.randn(48, 48), torch.randn(rows, 48)
    residual = input if destination == "both" else residual
    before, added = input.clone(), residual.clone()
    out = input if destination == "input" else residual
    with in_onednn_by_default() as recording:
        result = primcache.linear(
            input, weight_for(packed, weight), activation="relu", residual=residual, out=out
        )
    assert result is out
    assert recording.events[0].reason == "inplace"
    assert_product(out, "linear", before, weight, length=48, activation="relu", residual=added)


@pytest.mark.parametrize("dtype", dense.DTYPES, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_nan_survives_in_every_dtype(layer, dtype):
    name, input_shape, weight_shape, options = LAYERS[layer]
    input = torch.full(input_shape, math.nan, dtype=dtype)
    weight = torch.ones(weight_shape, dtype=dtype)
    expected = by_torch(name, input.double(), weight.double(), **options).isnan()
    for activation in ACTIVATIONS:
        result = getattr(primcache, name)(input, weight, activation=activation, **options)
        assert torch.equal(result.isnan(), expected), activation


def test_fused_hardswish_stays_finite_where_only_eagers_intermediate_overflows():
    input = torch.full((2, 1), 3e38)
    with in_onednn_by_default():
        result = primcache.linear(input, torch.ones(1, 1), activation="hardswish")
    assert_matches(result, by_torch("hardswish", input.double()).float())


def test_a_nan_in_an_overwritten_residual_survives():
    residual = torch.zeros(4, 16)
    residual[2, 5] = math.nan
    expected = (residual + 16).relu()
    with in_onednn_by_default():
        primcache.linear(
            torch.ones(4, 16),
            torch.ones(16, 16),
            activation="relu",
            residual=residual,
            out=residual,
        )
    assert_matches(residual, expected)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "tanh"])
def test_a_models_product_fuses_bias_residual_and_activation_around_special_values(
    activation, rows
):
    layer, input = nn.Linear(16, 24), torch.randn(rows, 16)
    residual = torch.randn(rows, 24)
    residual[0, : len(SPECIALS)] = torch.tensor(SPECIALS)
    function = getattr(F, activation)

    def block(input, residual):
        return function(layer(input) + residual)

    torch.compiler.reset()
    with torch.no_grad():
        with on_default_kernels(1, linears=1) as recording:
            result = torch.compile(block, backend="primcache")(input, residual)
        exact = function(layer(input).double() + residual)
        assert_matches(result, block(input, residual), exact)
    assert recording.events[0].attributes == f"activation={activation}"


def test_the_activation_is_part_of_the_key():
    input, weight = torch.full((1, 1, 4, 4), -2.0), torch.ones(1, 1, 1, 1)
    with in_onednn_by_default(3):
        for activation, expected in [("relu", 0.0), ("tanh", math.tanh(-2)), (None, -2.0)]:
            result = primcache.conv2d(input, weight, activation=activation)
            assert_matches(result, torch.full_like(input, expected))


@pytest.mark.parametrize(
    "residual", [torch.ones(2, 3, dtype=torch.float64), torch.ones(4, 2, 3), torch.tensor(2), 2.5]
)
def test_a_residual_promotes_and_broadcasts_as_a_sum_does(residual):
    operands, options = (torch.randn(2, 5), torch.randn(3, 5)), {"activation": "relu"}
    result = primcache.linear(*operands, residual=residual, **options)
    expected = by_torch("linear", *operands, residual=residual, **options)
    assert_matches(result, expected, atol=1e-5)


@pytest.mark.parametrize(
    "activation",
    ["swish", "exp", torch.relu, ["relu"], "hardtanh(1, 0)", "leaky_relu(nan)", "elu(2)"],
)
def test_an_unknown_activation_lists_the_known_ones(activation):
    with pytest.raises(ValueError, match=r"must be one of relu.*gelu_tanh, .*HIGH\), got"):
        primcache.linear(torch.ones(2, 3), torch.ones(4, 3), activation=activation)


def test_a_refused_destination_is_left_alone():
    out = torch.zeros(2, 5)
    with pytest.raises(primcache.InplaceError, match=r"\(2, 4\).*\(2, 5\)"):
        primcache.linear(torch.ones(2, 3), torch.ones(4, 3), activation="relu", out=out)
    assert not out.any()


AUTOCAST_CALLS = {
    "matmul": [(3, 8), (8, 4)],
    "bmm": [(2, 3, 8), (2, 8, 4)],
    "addmm": [(4,), (3, 8), (8, 4)],
    "linear": [(3, 8), (4, 8), (4,)],
    "conv1d": [(1, 4, 5), (4, 4, 3), (4,)],
    "conv2d": [(1, 4, 5, 5), (4, 4, 3, 3), (4,)],
    "conv3d": [(1, 4, 3, 3, 3), (4, 4, 2, 2, 2), (4,)],
}


@pytest.mark.parametrize("target", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", AUTOCAST_CALLS)
def test_autocast_gives_eagers_dtypes_forward_and_backward(name, dtype, target):
    operands = [
        torch.randint(-2, 3, shape).to(dtype).requires_grad_() for shape in AUTOCAST_CALLS[name]
    ]
    with torch.autocast("cpu", target), primcache.record() as recording:
        result, expected = getattr(primcache, name)(*operands), by_torch(name, *operands)
    assert_matches(result, expected)
    assert recording.events[0].impl or result.dtype not in dense.DTYPES
    gradients = [torch.autograd.grad(value.sum(), operands) for value in (result, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_casts_a_packed_weight_but_not_the_residual(residual_dtype):
    input, weight = torch.randint(-2, 3, (2, 8, 8)).float()
    options = {"activation": "relu", "residual": torch.ones(8, 8, dtype=residual_dtype)}
    with torch.autocast("cpu"):
        result = primcache.linear(input, primcache.pack(weight), **options)
        assert_matches(result, by_torch("linear", input, weight, **options))


def test_autocast_leaves_out_alone_in_a_repair_and_in_a_fallback():
    input, weight, out = torch.full((2, 3), 1.001), torch.ones(3, 3), torch.empty(2, 3)
    input[0, 0] = math.nan
    expected = (input @ weight).relu()
    with torch.autocast("cpu"):
        assert_matches(primcache.linear(input, weight, activation="relu", out=out), expected)
        assert not primcache.matmul(torch.ones(2, 0), torch.ones(0, 3), out=out).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_eagers_dtypes_to_the_other_families(dtype):
    input, weight = torch.randn(4, 8, dtype=dtype), torch.ones(8)
    calls = {"layer_norm": ((8,), weight), "softmax": (1,), "log_softmax": (1,), "add": (weight,)}
    calls |= dict.fromkeys([*ACTIVATIONS.keys() - {"gelu_tanh"}, "exp", "log", "sqrt"], ())
    with torch.autocast("cpu"):
        for name, rest in calls.items():
            assert (
                getattr(primcache, name)(input, *rest).dtype == by_torch(name, input, *rest).dtype
            )


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("leaky_relu(0.2)", lambda x: F.leaky_relu(x, 0.2)),
        ("leaky_relu(-3)", lambda x: F.leaky_relu(x, -3)),
        ("hardtanh(-0.5, 2)", lambda x: x.clamp(-0.5, 2)),
        ("hardtanh(-inf, 0.25)", lambda x: x.clamp(max=0.25)),
    ],
)
def test_an_activation_takes_a_slope_or_bounds(activation, function, layer):
    name, shape, weight_shape, options = LAYERS[layer]
    operands = torch.randn(shape), torch.randn(weight_shape)
    with in_onednn_by_default():
        result = getattr(primcache, name)(*operands, **options, activation=activation)
    assert_matches(result, function(getattr(F, name)(*operands, **options)), atol=1e-4)
