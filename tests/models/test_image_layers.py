"""Pooling, upsampling, transposed convolutions and the per-channel layers, in models."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support.routes import on_default_kernels
from support.small_models import randomised
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import primcache


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_as_eager(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True)


def large(rank):
    return torch.randn(2, 8, *{1: [33000], 2: [181, 183], 3: [31, 33, 34]}[rank])


def of_rank(name, rank, *arguments, **options):
    return getattr(nn, f"{name}{rank}d")(*arguments, **options)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_optimize_takes_each_module(rank):
    modules = {
        f"max_pool{rank}d": of_rank("MaxPool", rank, 3, 2, 1, ceil_mode=True),
        f"avg_pool{rank}d": of_rank("AvgPool", rank, 3, 2, 1, count_include_pad=False),
        f"adaptive_avg_pool{rank}d": of_rank("AdaptiveAvgPool", rank, 3),
        f"model_conv_transpose{rank}d": of_rank("ConvTranspose", rank, 8, 8, 2, padding=1),
        "instance_norm": of_rank("InstanceNorm", rank, 8, affine=True),
        "interpolate": nn.Upsample(scale_factor=1.1),
    }
    input = large(rank)
    modules.pop("max_pool1d", None)
    for name, module in modules.items():
        randomised(module.eval())
        expected = module(input)
        with on_default_kernels(1) as recording:
            assert_as_eager(primcache.optimize(module)(input), expected)
        assert recording.events[0].op == name


@pytest.mark.parametrize(
    "module",
    [
        nn.MaxPool2d(2, return_indices=True),
        nn.Upsample((9, 9), mode="bicubic"),
        nn.AdaptiveAvgPool2d(1),
        nn.InstanceNorm2d(8, track_running_stats=True),
        nn.ConvTranspose2d(8, 8, 2, groups=2),
    ],
    ids=lambda module: type(module).__name__,
)
def test_what_no_kernel_speeds_up_stays_with_torch_and_is_no_fallback(module):
    input, optimised = large(2), primcache.optimize(copy.deepcopy(module))
    with primcache.override(strict=True), on_default_kernels(0):
        assert_as_eager(optimised(input), module(input))
    assert_as_eager(optimised.state_dict(), module.state_dict())


def test_an_output_size_may_be_an_array():
    module, input = nn.AdaptiveAvgPool2d(torch.tensor([2, 3]).numpy()), large(2)
    expected = module(input)
    with on_default_kernels(1):
        assert_as_eager(primcache.optimize(module)(input), expected)


def test_gradients_and_onednns_route_are_left_to_torch():
    module, input = primcache.optimize(nn.ConvTranspose1d(8, 8, 2)), large(1)
    with on_default_kernels(0):
        with primcache.override(route="onednn"):
            module(input)
        with torch.enable_grad():
            module(input).sum().backward()
    assert module.weight.grad is not None


def test_a_transposed_weight_is_packed_once_and_again_when_it_changes():
    module = primcache.optimize(nn.ConvTranspose1d(64, 64, 16, 8, 4))
    with on_default_kernels(3) as recording:
        for length, factor in (129, 1), (140, 1), (140, 2):
            if factor != 1:
                module.weight.mul_(factor)
            input = torch.randn(1, 64, length)
            expected = F.conv_transpose1d(input, module.weight, module.bias, 8, 4)
            assert_as_eager(module(input), expected)
    assert [event.pack_reason for event in recording.events] == ["first", "", "changed"]


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("norm", [weight_norm, nn.utils.weight_norm])
def test_a_transposed_module_is_taken_with_its_weight_norm(norm):
    module, eager = (norm(nn.ConvTranspose2d(64, 64, 4, 2)) for _ in range(2))
    eager.load_state_dict(module.state_dict())
    for each in (primcache.optimize(module, freeze=True), eager):
        each.to(memory_format=torch.channels_last)
    with on_default_kernels(3) as recording:
        for size, factor in (12, None), (2, None), (12, 2):
            input = torch.randn(1, 64, size, size)
            for parameter in (*module.parameters(), *eager.parameters()) if factor else ():
                parameter.mul_(factor)
            assert_as_eager(module(input), eager(input))
    assert [bool(event.pack_reason) for event in recording.events] == [True, False, True]
    assert_as_eager(primcache.restore(module)(input), eager(input))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(64, 32, 1)
        self.pool, self.slope = nn.MaxPool2d(2, ceil_mode=True), nn.PReLU(32)
        self.norm, self.instance = nn.BatchNorm2d(32), nn.InstanceNorm2d(32, affine=True)
        self.up, self.twice = nn.ConvTranspose2d(32, 32, 2, 2), nn.Upsample(scale_factor=2)

    def forward(self, x):
        skip = self.first(x)
        low = self.instance(self.slope(self.norm(self.pool(skip))))
        high = F.avg_pool2d(self.twice(self.up(low)), 2)
        high = F.interpolate(high, skip.shape[2:], mode="bilinear", align_corners=True)
        out = self.last(torch.cat((skip * skip.mean((2, 3), keepdim=True), high), 1))
        return out, out.mean([-2, -1]), F.adaptive_avg_pool2d(high, (None, 2))


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up = nn.Conv1d(3, 32, 3), weight_norm(nn.ConvTranspose1d(32, 32, 16, 8, 4))
        self.last = nn.Conv1d(32, 32, 3)

    def forward(self, x):
        return F.avg_pool1d(self.last(self.up(self.first(x))), 4, 2, 2)


UNET = {"conv2d": 2, "adaptive_avg_pool2d": 3, "interpolate": 2} | dict.fromkeys(
    ("max_pool2d", "avg_pool2d", "batch_norm", "prelu", "group_norm", "model_conv_transpose2d"), 1
)
VOCODER = {"conv1d": 2, "model_conv_transpose1d": 1, "avg_pool1d": 1}


@pytest.mark.parametrize(("make", "rank", "calls"), [(UNet, 2, UNET), (Vocoder, 1, VOCODER)])
def test_a_compiled_network_is_one_program(make, rank, calls, compile_model, crossings):
    model = make().eval()
    randomised(model)
    compiled = compile_model(model)
    for sizes in (11, 14), (8, 21):
        input = torch.randn(2, 3, *sizes[:rank])
        crossings.clear()
        with on_default_kernels() as recording:
            assert_as_eager(compiled(input), model(input))
        assert Counter(event.op for event in recording.events) >= Counter(calls)
        assert len(crossings) == 1


class Smoothing(nn.Module):
    """A vocoder's upsampling by one fixed filter for all channels."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(3, 20, 3), nn.Conv1d(20, 4, 3)
        self.register_buffer("filter", torch.randn(1, 1, 12))

    def forward(self, x):
        x = self.first(x)
        filters = self.filter.expand(x.shape[1], -1, -1)
        return self.last(F.conv_transpose1d(x, filters, stride=2, groups=x.shape[1]))


def test_a_depthwise_transposed_convolution_is_part_of_a_program(compile_model, crossings):
    model = Smoothing()
    compiled = compile_model(model)
    for length in 11, 30:
        input = torch.randn(2, 3, length)
        model.filter.normal_()
        with on_default_kernels() as recording:
            assert_as_eager(compiled(input), model(input))
        assert recording.events[1].impl == "primcache:transposed"
    assert crossings == [3, 3]


def test_a_nearest_position_that_depends_on_the_layout_is_left_to_torch(compile_model):
    model = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Upsample(scale_factor=2.004))
    input = torch.randn(1, 3, 5, 90)
    with on_default_kernels(1):
        assert_as_eager(compile_model(model)(input), model(input))


def test_a_step_that_onednn_lacks_is_no_fallback_on_its_route(compile_model):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Upsample((7, 9), mode="bilinear"))
    input = torch.randn(1, 3, 5, 4)
    with primcache.override(route="onednn", strict=True):
        assert_as_eager(compile_model(model)(input), model(input))
