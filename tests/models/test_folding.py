"""What is folded into a product is never stale, and what only looks alike is left."""

import copy
import gc
import operator
import weakref

import pytest
import torch
import torch.nn.functional as F
from support.routes import on_default_kernels
from support.small_models import assert_same, randomised
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import primcache
from primcache.models.weights import registry

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def only_call(fast, eager, input):
    """Its event. A program may first copy a residual into its own layout."""
    with on_default_kernels() as recording:
        assert_same(fast(input), eager(input))
    (event,) = (event for event in recording.events if event.op != "cat")
    return event


def assert_follows_each_tensor(fast, model, eager, input):
    """`fast` runs `model`, of which `eager` is a plain copy. It packs only after a write."""
    pairs = zip(model.state_dict().values(), eager.state_dict().values(), strict=True)
    for tensors in [(), *(pair for pair in pairs if pair[0].is_floating_point())]:
        for tensor in tensors:
            tensor.view(-1)[-1] += 0.5
        assert "packed" in only_call(fast, eager, input).operands
        assert not only_call(fast, eager, input).pack_ms


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, nn.utils.weight_norm])
@pytest.mark.parametrize(
    ("make", "dim"), [(lambda: nn.Conv1d(4, 6, 3), 2), (lambda: nn.Linear(7, 6), 0)]
)
def test_weight_norm(accelerate, norm, make, dim):
    model, eager = (nn.Sequential(norm(make(), dim=dim)) for _ in range(2))
    eager.load_state_dict(model.state_dict())
    assert_follows_each_tensor(accelerate(model), model, eager, torch.randn(2, 4, 7))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("window", [1, 3])
def test_a_channels_last_direction_gives_eagers_layout(dim, window):
    layer = parametrizations.weight_norm(nn.Conv2d(4, 6, window), dim=dim)
    eager, input = layer.to(memory_format=torch.channels_last), torch.randn(2, 4, 5, 7)
    fast = primcache.optimize(copy.deepcopy(eager))
    with on_default_kernels(1):
        assert fast(input).stride() == eager(input).stride()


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


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_frozen_convolution_keeps_its_one_copy_and_follows_its_norm(compile_model, precision):
    eager = Scaled(lambda m, x: F.relu6(m.norm(m.conv(x)) * m.gamma[:, None, None] + x))
    model = primcache.optimize(copy.deepcopy(eager), precision=precision, freeze=True)
    fast, input = compile_model(model), torch.randn(2, 4, 4, 4)
    for name in ("norm.running_var", "norm.bias", "conv.bias", "gamma"):
        for each in (model, eager):
            operator.attrgetter(name)(each).add_(0.5)
        assert only_call(fast, eager, input).op == "conv2d"
    with primcache.override(route="onednn", strict=True):
        assert_same(fast(input), eager(input))
    (packed,) = registry.packed_forms([model.conv.weight])
    held = weakref.ref(packed)
    del packed
    primcache.restore(model)
    gc.collect()
    assert held() is None


def as_tensorflow(x):
    across, down = (max(3 - (size % 2 or 2), 0) for size in (x.shape[3], x.shape[2]))
    return F.pad(x, (across // 2, across - across // 2, down // 2, down - down // 2))


@pytest.mark.parametrize(
    ("pad", "own", "is_folded"),
    [
        (nn.ZeroPad2d(1), (0, 1), True),
        (nn.ConstantPad2d((0, 1, 2, 0), 0.0), 1, True),
        (lambda x: F.pad(x, (2, 0)), "valid", True),
        (as_tensorflow, 0, True),
        (nn.ConstantPad2d(1, 0.5), 0, False),
        (nn.ReflectionPad2d(1), 0, False),
        (lambda x: F.pad(x, (1, -1)), 0, False),
        (lambda x: F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0)), 0, False),
    ],
)
def test_padding(compile_model, pad, own, is_folded):
    model = Scaled(lambda m, x: m.conv(pad(x)))
    model.conv = nn.Conv2d(4, 6, 3, 2, own)
    fast = compile_model(model)
    for size in (7, 10):
        input = torch.randn(2, 4, size, size + 5)
        with on_default_kernels(1):
            actual, expected = fast(input), model(input)
        assert_same(actual, expected)
        assert actual.stride() == expected.stride()
    assert ("with torch: nothing" in primcache.explain(model)) == is_folded


@pytest.mark.parametrize(
    ("dtype", "variance", "eps"), [(torch.float32, 0, 0), (torch.float16, 1e-4, 1e-5)]
)
def test_a_norm_that_would_make_a_weight_infinite_is_not_folded(
    compile_model, dtype, variance, eps
):
    model = nn.Sequential(nn.Conv1d(2, 1, 1, bias=False), nn.BatchNorm1d(1, eps)).eval().to(dtype)
    model[0].weight.copy_(torch.tensor([[2048], [-1024]]))
    model[1].running_mean.fill_(-1)
    model[1].running_var.fill_(variance)
    input = torch.full((2, 2, 3), 2**-10, dtype=dtype)
    with on_default_kernels(1):
        torch.testing.assert_close(compile_model(model)(input), model(input), equal_nan=True)
