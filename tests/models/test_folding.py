"""What is folded into a product is never stale, and what only looks alike is left."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.routes import on_default_kernels
from support.small_models import assert_same, randomised
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import primcache

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_follows_each_tensor(fast, model, eager, input, calls=1):
    """`fast` runs `model`, of which `eager` is a plain copy. It packs only after a write."""
    pairs = zip(model.state_dict().values(), eager.state_dict().values(), strict=True)
    for tensors in [(), *(pair for pair in pairs if pair[0].is_floating_point())]:
        for tensor in tensors:
            tensor.view(-1)[-1] += 0.5
        for _ in range(2):
            with on_default_kernels(calls) as recording:
                assert_same(fast(input), eager(input))
        assert "packed" in recording.events[0].operands
        assert not recording.events[0].pack_ms


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.parametrize(
    ("make", "dim"), [(lambda: nn.Conv1d(4, 6, 3), 2), (lambda: nn.Linear(7, 6), 0)]
)
def test_weight_norm(accelerate, norm, make, dim):
    model, eager = (nn.Sequential(norm(make(), dim=dim)) for _ in range(2))
    eager.load_state_dict(model.state_dict())
    assert_follows_each_tensor(accelerate(model), model, eager, torch.randn(2, 4, 7))


def test_a_weight_norm_trains_and_can_be_removed():
    layer, input = parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), torch.randn(2, 4, 7)
    eager = copy.deepcopy(layer)
    primcache.optimize(layer, precision="int8", freeze=True)
    with torch.enable_grad():
        found = [
            torch.autograd.grad(it(input).square().sum(), it.parameters()) for it in (layer, eager)
        ]
    torch.testing.assert_close(*found)
    with on_default_kernels(1):
        layer(input), eager(input)
    assert primcache.explain(layer).layers[0].nbytes
    parametrize.remove_parametrizations(layer, "weight")
    with on_default_kernels(1):
        assert_same(layer(input), eager(input))
    assert type(primcache.restore(layer)) is nn.Conv1d


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.conv, self.norm = nn.Linear(4, 4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.gamma, self.function = nn.Parameter(torch.randn(4)), function
        randomised(self).eval()

    def forward(self, input):
        return self.function(self, input)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x + m.gamma * m.linear(x),
        lambda m, x: (m.linear(x) / 3).relu(),
        lambda m, x: m.norm(m.conv(x)) * m.gamma[:, None, None] + x,
        lambda m, x: m.conv(x).mul_(m.gamma.view(1, -1, 1, 1)),
        lambda m, x: -0.2 * m.norm(m.conv(x)),
        lambda m, x: F.linear(x, m.linear.weight[1:3], m.linear.bias[1:3]) * 2,
    ],
)
def test_a_scale(compile_model, function):
    model = Scaled(function)
    fast, input = compile_model(model), torch.randn(2, 4, 4, 4)
    assert_follows_each_tensor(fast, model, copy.deepcopy(model), input)
    assert "with torch: nothing" in primcache.explain(model)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.conv(x) * m.gamma,
        lambda m, x: m.linear(x) * m.gamma[:, None],
        lambda m, x: m.linear(x) * m.gamma.flip(0),
        lambda m, x: m.linear(x) * x[0, 0, 0],
        lambda m, x: 2 / m.linear(x),
        lambda m, x: F.linear(x, m.linear.weight, m.gamma[:1]) * m.gamma,
        lambda m, x: F.linear(x, m.linear.weight[1:3], m.linear.bias[:2]),
    ],
)
def test_what_is_nearly_a_scale_stays_right(compile_model, function):
    model, input = Scaled(function), torch.randn(2, 4, 4, 4)
    with on_default_kernels():
        assert_same(compile_model(model)(input), model(input))
