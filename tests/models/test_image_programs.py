"""What a program spares large images: the copies of a ``cat``, and results that are used once."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support.comparison import assert_same_bits
from support.routes import has, on_default_kernels
from support.small_models import randomised
from torch import nn

import primcache
from primcache.pytorch.dispatch import Hooks

SEEDS = {"brief": 1, "long": 150}.get(os.environ.get("HYPOTHESIS_PROFILE"), 4)

pytestmark = pytest.mark.skipif(not has("AVX2"), reason="convolutions are then oneDNN's")


@pytest.fixture(autouse=True)
def _no_gradients_and_two_threads(fresh_state):
    torch.set_num_threads(2)
    with torch.no_grad():
        yield


def assert_as_eager(compiled, model, input):
    """The profiler has the steps made as single calls, which store every result."""
    with on_default_kernels():
        actual = compiled(input)
    expected = model(input)
    torch.testing.assert_close(
        actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True, check_stride=True
    )
    with torch.profiler.profile():
        assert_same_bits(compiled(input), actual)


def elements_stored(compiled, input):
    """Between the steps of a call."""
    compiled(input)
    arena = Hooks().arenas.arena.view(torch.int32).fill_(-1)
    compiled(input)
    return int((arena != -1).sum())


class InvertedResidual(nn.Module):
    def __init__(self, is_gated=False):
        super().__init__()
        self.first, self.expand = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 96, 1)
        self.depthwise = nn.Conv2d(96, 96, 3, padding=1, groups=96)
        self.project, self.last = nn.Conv2d(96, 8, 1), nn.Conv2d(8, 2, 1)
        excite = nn.Conv2d(96, 4, 1), nn.SiLU(), nn.Conv2d(4, 96, 1), nn.Sigmoid()
        self.excite = nn.Sequential(*excite) if is_gated else None

    def forward(self, image):
        narrow = self.first(image)
        wide = F.hardswish(self.depthwise(F.relu6(self.expand(narrow))))
        if self.excite:
            wide = wide * self.excite(wide.mean((2, 3), keepdim=True))
        return self.last(narrow + self.project(wide))


@pytest.mark.parametrize(("is_gated", "wide_results"), [(False, 0), (True, 1)])
def test_the_wide_middle_of_a_block_is_stored_only_for_a_gate_to_measure(
    compile_model, crossings, is_gated, wide_results
):
    model = randomised(InvertedResidual(is_gated).eval())
    compiled = compile_model(model)
    # Single calls then sum the gate's averages in the same order as the program.
    sizes = (3, 3, 61, 29), (2, 3, 5, 4), (2, 3, 45, 52)
    for input in (torch.randn(it).contiguous(memory_format=torch.channels_last) for it in sizes):
        assert_as_eager(compiled, model, input)
    assert len(crossings) == 3
    positions, stored = input[:, 0].numel(), elements_stored(compiled, input)
    assert stored // (96 * positions) == wide_results


def random_layers(draw, rank):
    """Their results are wide, and take few multiplications."""
    convolution, channels = getattr(nn, f"Conv{rank}d"), draw.choice((40, 64, 75))
    layers = [convolution(3, channels, draw.choice((1, 2)))]
    for stride in draw.sample((1, 1, 1, 2, 3), 2):
        window, dilation = draw.choice((1, 2, 3, 5)), draw.choice((1, 1, 2))
        padding = draw.randint(0, window // 2 * dilation)
        layers += draw.choice(([], [nn.Tanh(), nn.ELU()]))
        layers.append(convolution(channels, channels, window, stride, padding, dilation, channels))
    return nn.Sequential(*layers, convolution(channels, 9, 1), nn.Softmax(1))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_bands_of_any_geometry_give_the_bits_of_whole_images(compile_model, seed):
    draw, rank = random.Random(seed), 2 - seed % 4 // 3
    model = randomised(random_layers(draw, rank).eval())
    compiled = compile_model(model)
    for threads in (1, 3, 2):
        torch.set_num_threads(threads)
        sizes = [draw.randint(80, 170), draw.randint(60, 90)]
        input = torch.randn(2 + seed % 2, 3, *(sizes if rank == 2 else [math.prod(sizes)]))
        input.view(-1)[draw.randrange(input.numel())] = math.nan
        assert_as_eager(compiled, model, input)


class Joined(nn.Module):
    """Each kind of step makes a part, and each kind of convolution reads one where it lies."""

    def __init__(self):
        super().__init__()
        self.first, self.winograd = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)
        self.pointwise, self.dense = nn.Conv2d(64, 8, 1), nn.Conv2d(8, 8, 3, padding=1)
        self.depthwise = nn.Conv2d(8, 16, 3, padding=1, groups=8)
        self.up, self.last = nn.ConvTranspose2d(8, 5, 1), nn.Conv2d(self.channels, 2, 1)

    channels = 2 * 64 + 4 * 8 + 16 + 5

    def parts(self, image):
        first = self.first(image)
        narrow = self.pointwise(first)
        dense = F.gelu(self.dense(narrow) + narrow)
        pooled = F.max_pool2d(dense, 3, 1, 1)
        others = self.winograd(first), self.depthwise(narrow), self.up(narrow)
        return first, narrow, dense, pooled, pooled * dense, *others

    def forward(self, image):
        return self.last(torch.cat(self.parts(image), 1))


def test_the_parts_of_a_cat_are_written_in_place(compile_model, crossings):
    model = randomised(Joined().eval())
    compiled, input = compile_model(model), torch.randn(2, 3, 9, 7)
    assert_as_eager(compiled, model, input)
    assert len(crossings) == 1
    assert elements_stored(compiled, input) == Joined.channels * 2 * 9 * 7

    input = torch.randn(3, 3, 6, 11)
    input[1, 0, 2, 3] = math.inf
    repairs = primcache.stats().repairs
    assert_as_eager(compiled, model, input)
    assert primcache.stats().repairs > repairs
    with primcache.override(route="onednn"):
        input = torch.randn(2, 3, 4, 5)
        torch.testing.assert_close(compiled(input), model(input), rtol=1e-3, atol=1e-3)


def test_a_part_may_also_be_an_input_an_output_or_in_another_cat(compile_model):
    first, second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)

    def join(image):
        shared = first(image)
        returned = second(shared)
        both = torch.cat((image, shared, shared, returned), -3)
        return both, returned, torch.cat((second(returned), both, shared), 1)

    compiled = compile_model(join)
    for input in torch.randn(2, 8, 5, 6), torch.randn(1, 6, 5, 8).permute(0, 3, 1, 2):
        with on_default_kernels():
            torch.testing.assert_close(compiled(input), join(input), check_stride=True)


@pytest.mark.parametrize(
    ("rank", "mode", "layout"),
    [
        (1, "reflect", torch.contiguous_format),
        (2, "reflect", torch.channels_last),
        (2, "replicate", torch.contiguous_format),
    ],
)
def test_a_border_of_an_images_own_positions_is_part_of_the_program(
    compile_model, crossings, rank, mode, layout
):
    convolution = getattr(nn, f"Conv{rank}d")
    first, second = convolution(3, 9, 1), convolution(9, 4, 5, padding=2, padding_mode=mode)

    def pad(image):
        amounts = (3, 1, 0, 2)[: 2 * rank]
        inner = first(image)
        return F.pad(second(inner), amounts, mode), F.pad(inner, amounts, mode)

    compiled = compile_model(pad)
    for sizes in (6, 5), (700, 4), (4, 700):
        input = torch.randn(2, 3, *sizes[:rank]).contiguous(memory_format=layout)
        with on_default_kernels() as recording:
            torch.testing.assert_close(compiled(input), pad(input), check_stride=True)
        assert [event.op for event in recording.events].count("pad") == 3
    assert len(crossings) == 3
