import pytest
import torch
import torch.nn.functional as F
from support import small_models
from support.routes import on_default_kernels
from support.small_models import assert_same
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import activations

import primcache


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4).eval()
        small_models.randomised(self.norm)
        self.function = function

    def forward(self, input):
        return self.function(self, input)


@pytest.fixture
def compare(compile_model):
    """Checks results, strides and effects on the input against eager, and returns the events."""

    def run(function, shape=(2, 4, 6, 6), calls=1):
        model, input = Layers(function), torch.randn(shape) * 3
        input.view(-1)[0] = torch.nan
        inputs = input.clone(), input.clone()
        with torch.no_grad():
            expected = model(inputs[0])
            with on_default_kernels(calls) as recording:
                actual = compile_model(model)(inputs[1])
        assert_same(actual, expected)
        assert_same(inputs[1], inputs[0])
        assert actual.stride() == expected.stride()
        return recording.events

    return run


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (F.relu, "relu"),
        (torch.Tensor.relu_, "relu"),
        (nn.ReLU6(inplace=True), "relu6"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(), "silu"),
        (nn.LeakyReLU(), "leaky_relu"),
        (torch.tanh, "tanh"),
        (nn.LeakyReLU(0.2), "leaky_relu(0.2)"),
        (nn.Hardtanh(-2, 2), "hardtanh(-2.0, 2.0)"),
        (lambda x: x.clamp(max=0.5), "hardtanh(-inf, 0.5)"),
        (lambda x: x.clamp_(0, 6), "relu6"),
        (lambda x: x * torch.sigmoid(x), "silu"),
        (lambda x: x * F.relu6(x + 3) / 6, "hardswish"),
        (lambda x: F.relu6(x + 3, True) / 6, "hardsigmoid"),
        (activations.NewGELUActivation(), "gelu_tanh"),
        (activations.FastGELUActivation(), "gelu_tanh"),
        (activations.GELUActivation(True), "gelu"),
        (torch.sin, None),
    ],
)
def test_fuses_residual_and_activation(compile_model, activation, name):
    model = Layers(lambda m, x: activation(x + F.dropout(m.linear(x), 0.5, False)))
    input = torch.randn(5, 6) * 3
    input[0, 0] = torch.nan
    with torch.no_grad(), on_default_kernels(1) as recording:
        assert_same(compile_model(model)(input), model(input))
    (event,) = recording.events
    assert "residual" in event.operands
    assert "packed" in event.operands
    assert event.attributes == (f"activation={name}" if name else "")


def test_a_changed_slope_is_honoured(compile_model):
    model, input = nn.Sequential(nn.Linear(6, 6), nn.LeakyReLU()), torch.randn(5, 6)
    compiled = compile_model(model)
    for slope in (0.2, -1.5):
        model[1].negative_slope = slope
        with torch.no_grad(), on_default_kernels(1):
            assert_same(compiled(input), model(input))


def test_folds_batch_norm_and_keeps_chains_channels_last(compare):
    def chain(m, x):
        hidden = F.max_pool2d(F.relu(m.norm(m.conv(x))), 3, 1, 1)
        return m.conv(hidden) + hidden

    first, pooling, second = compare(chain, calls=3)
    assert pooling.op == "max_pool2d"
    assert "activation=relu" in first.attributes
    assert second.operands.count(":acdb") == 2


def written_between(m, x):
    product = m.linear(x)
    x.mul_(2)
    return product + x


def written_in_norm_input(m, x):
    product = m.conv(x)
    x.add_(1)
    return m.norm(product)


def added_into_input(m, x):
    x += m.linear(x)
    return x.relu()


def written_through_view(m, x):
    hidden = m.conv(m.conv(x))
    hidden.view(-1).mul_(2)
    return m.conv(hidden)


def autocast_between(m, x):
    product = m.linear(x)
    with torch.autocast("cpu"):
        return product + x


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        (written_between, 1),
        (written_in_norm_input, 1),
        (added_into_input, 2),
        (written_through_view, 3),
        (autocast_between, 1),
        (lambda m, x: (product := m.linear(x)).relu() + product, 3),
        (lambda m, x: (product := m.linear(x)) + product, 2),
        (lambda m, x: x.mT + m.linear(x), 2),
        (lambda m, x: m.linear(x[:1]) + x, 2),
        (lambda m, x: m.linear(x) + x.double(), 1),
        (lambda m, x: torch.add(m.linear(x), x, alpha=2), 1),
        (lambda m, x: m.conv(m.conv(x)).view(2, -1), 2),
        (lambda m, x: F.batch_norm(m.conv(x[1:]), None, None, training=True), 1),
        (lambda m, x: F.linear(x, x[1, 0]), 1),
        (lambda m, x: torch.addmm(m.linear.bias, x[0, 0], m.linear.weight).view(4, 9), 1),
    ],
)
def test_what_must_not_be_fused_stays_right(compare, function, calls):
    compare(function, calls=calls)


@pytest.mark.parametrize(
    ("make", "make_input", "products"),
    [
        (small_models.bert, lambda size: torch.randint(99, (2, size)), 2 * 6 + 1),
        (small_models.gpt2, lambda size: torch.randint(99, (2, size)), 2 * 4 + 1),
        (small_models.resnet, lambda size: torch.randn(2, 3, size + 40, size + 51), 12),
    ],
)
def test_one_graph_serves_every_size(make, make_input, products):
    model, counter = make(), CompileCounterWithBackend("primcache")
    compiled = torch.compile(model, backend=counter, dynamic=True)
    for size in (7, 12, 29):
        input = make_input(size)
        with torch.no_grad(), on_default_kernels() as recording:
            assert_same(compiled(input)[0], model(input)[0])
        assert sum(event.op in ("linear", "conv2d") for event in recording.events) == products
    # torch 2.10 itself guards on the parity of the sizes that it pools, whatever the backend.
    is_guarded = make is small_models.resnet and torch.__version__.startswith("2.10.")
    assert counter.frame_count == (3 if is_guarded else 1)


@pytest.mark.parametrize("make", [small_models.bert, small_models.gpt2, small_models.resnet])
def test_adds_no_guard(make):
    from primcache.models.backend import compile_graph

    added = []

    def watched(module, inputs):
        shapes = torch._guards.TracingContext.get().fake_mode.shape_env
        before = len(shapes.guards), len(shapes.replacements)
        compiled = compile_graph(module, inputs)
        added.append((len(shapes.guards), len(shapes.replacements)) != before)
        return compiled

    input = torch.randn(2, 3, 40, 50) if make is small_models.resnet else torch.randint(99, (2, 7))
    with torch.no_grad():
        torch.compile(make(), backend=watched, dynamic=True)(input)
    assert added == [False]


def test_compiles_an_optimised_model(compile_model):
    model, input = small_models.mlp(), torch.randn(5, 24)
    with torch.no_grad():
        expected = model(input)
        with on_default_kernels(3):
            assert_same(compile_model(primcache.optimize(model))(input), expected)


def pinned_by_a_check(x, number):
    factor = x[2].item()
    torch._check(factor == 2.0)
    return x * factor


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, number: number**x if number == -1.0 else x, [-1.0]),
        (lambda x, number: x / number if number == 0 else x, [0.0, -0.0]),
        (lambda x, number: x * number if number == 3.0 else x, [3.0, 4.0]),
        (pinned_by_a_check, [1.0]),
    ],
)
def test_floats_that_dynamo_holds_to_one_value(compile_model, function, numbers):
    compiled, input = compile_model(function), torch.arange(4.0)
    for number in numbers:
        torch.testing.assert_close(compiled(input, number), function(input, number), equal_nan=True)
