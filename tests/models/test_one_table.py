"""A compiled model takes what `optimize` takes, and keeps the options that it was given."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import families
from support.routes import on_default_kernels
from support.small_models import assert_same, randomised
from torch import nn

import primcache


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (nn.GroupNorm(2, 4, eps=0.1), "group_norm"),
        (nn.RMSNorm(6), "rms_norm"),
        (nn.Mish(), "mish"),
        (nn.ELU(0.5), "elu"),
        (nn.Softplus(2.0), "softplus"),
        (nn.GELU(), "gelu"),
        (nn.Softmax(1), "softmax"),
        (lambda x: x.log_softmax(-1), "log_softmax"),
        (lambda x: x @ x.mT, "matmul"),
    ],
)
def test_a_layer_on_its_own_is_taken(compile_model, layer, op):
    layer = randomised(layer) if isinstance(layer, nn.Module) else layer
    input = torch.randn(3, 4, 6)
    with on_default_kernels(1) as recording:
        assert_same(compile_model(layer)(input), layer(input))
    assert recording.events[0].op == op


def calls_of(model, *inputs, **named):
    with primcache.record() as recording:
        model(*inputs, **named)
    assert all(event.outcome != "fallback" for event in recording.events)
    return [(it.op, it.attributes, "residual" in it.operands) for it in recording.events]


@pytest.mark.heavy
def test_an_optimised_decoder_gives_the_plain_ones_graph(compile_model):
    model = families.llama()
    batch = families.batch_for(model)
    expected = calls_of(compile_model(model), **batch)
    assert {"model_rms_norm", "rotary", "gate", "attention"} <= {op for op, *_ in expected}
    for options in ({}, {"precision": "int8", "freeze": True}):
        twin = primcache.optimize(copy.deepcopy(model), **options)
        assert calls_of(compile_model(twin), **batch) == expected


def test_excluded_modules_stay_with_torch(compile_model):
    inner = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), inner, nn.Linear(8, 8), nn.ReLU())
    input = torch.randn(3, 8)
    expected = model(input)
    primcache.optimize(model, exclude=["1", "2"], precision="bfloat16")
    with primcache.record() as recording:
        assert (compile_model(model)(input) - expected).abs().max() < 0.05
    ran = [(event.impl, event.attributes) for event in recording.events]
    assert ran == [("primcache:16-bit", ""), ("primcache:16-bit", "activation=relu")]


def overwritten(layer, x):
    hidden = layer(x)
    before = hidden + 1
    F.leaky_relu(hidden, 0.3, True)
    return before, hidden, layer(hidden)


def overwritten_under_a_view(layer, x):
    hidden = layer(x)
    view = hidden[0]
    hidden.tanh_()
    return view, layer(hidden)


def overwritten_in_part(layer, x):
    hidden = layer(x)
    hidden.chunk(2, -1)[0].relu_()
    return (layer(hidden),)


def overwritten_by_a_wider_sum(layer, x):
    hidden = layer(x)
    hidden += x.double()
    return (hidden,)


def overwritten_input(layer, x):
    return layer(F.leaky_relu(x.contiguous(), 0.3, True)), x


@pytest.mark.parametrize(
    ("function", "operators"),
    [
        (overwritten, ["linear", "add", "leaky_relu", "linear"]),
        (overwritten_under_a_view, ["linear", "linear"]),
        (overwritten_in_part, ["linear", "linear"]),
        (overwritten_by_a_wider_sum, ["linear"]),
        (overwritten_input, ["linear"]),
    ],
)
def test_a_write_is_taken_only_where_nothing_else_sees_it(compile_model, function, operators):
    layer, input = nn.Linear(6, 6), torch.randn(3, 6)
    expected = function(layer, input.clone())
    with on_default_kernels() as recording:
        actual = compile_model(function)(layer, input)
    for ours, eagers in zip(actual, expected, strict=True):
        assert_same(ours, eagers)
    assert [event.op for event in recording.events] == operators


def test_a_vocoders_block_is_one_program(compile_model, crossings):
    first, second = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 5, padding=2)

    def block(x):
        total = first(F.leaky_relu(x, 0.1)) + x
        total += total * second(x).sigmoid()
        return first(torch.tanh(total / 3))

    input = torch.randn(2, 4, 9)
    with on_default_kernels():
        assert_same(compile_model(block)(input), block(input))
    assert crossings == [8]
