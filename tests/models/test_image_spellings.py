"""The usual spellings of convolutional blocks keep a network in one program."""

import pytest
import torch
import torch.nn.functional as F
from support.routes import has, on_default_kernels
from torch import nn

import primcache
from primcache.models.capture import traces

pytestmark = pytest.mark.skipif(not has("AVX2"), reason="convolutions are then oneDNN's")


@pytest.fixture(autouse=True)
def _no_gradients(fresh_state):
    with torch.no_grad():
        yield


def assert_one_program_each(compiled, function, inputs, crossings):
    """Gives the operators of the last call."""
    for input in inputs:
        with on_default_kernels() as recording:
            torch.testing.assert_close(compiled(input), function(input), check_stride=True)
    assert len(crossings) == len(inputs)
    return [event.op for event in recording.events]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_shuffles_of_pixels_are_steps(compile_model, crossings, layout):
    first, second, last = nn.Conv2d(3, 144, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(144, 2, 1)

    def shuffle(image):
        large = F.pixel_shuffle(first(image), 3)
        inner = F.leaky_relu(F.pixel_unshuffle(second(large), 3), 0.2, inplace=True)
        return large, F.pixel_shuffle(inner, 1), last(inner)

    compiled = compile_model(shuffle)
    inputs = [torch.randn(it).to(memory_format=layout) for it in ((2, 3, 4, 5), (3, 3, 7, 2))]
    assert_one_program_each(compiled, shuffle, inputs, crossings)
    with primcache.override(route="onednn"):
        torch.testing.assert_close(compiled(inputs[0]), shuffle(inputs[0]), check_stride=True)


def test_views_joins_and_gates_are_steps_however_they_are_spelled(compile_model, crossings):
    first, gate, last = nn.Conv2d(3, 24, 1), nn.Linear(24, 24), nn.Conv2d(18, 2, 1)

    def spell(image):
        wide = F.channel_shuffle(F.dropout2d(first(image), training=False), 3)
        means = wide.mean(3).mean(-1)
        gated = wide * gate(means).view_as(means)[..., None, None].expand_as(wide)
        parts = F.glu(gated, 1), wide.narrow(dim=1, start=-8, length=6)
        return last(torch.concatenate(parts, axis=1))

    inputs = torch.randn(2, 3, 4, 5), torch.randn(3, 3, 7, 2)
    assert_one_program_each(compile_model(spell), spell, inputs, crossings)


def test_a_mean_of_all_positions_is_a_pool_at_any_rank(compile_model, crossings):
    solid, line = nn.Conv3d(3, 4, 1), nn.Conv1d(4, 4, 1)

    def average(image):
        inner = solid(image)
        flat = line(inner.flatten(2))
        gated = line(flat * flat.mean(-1, keepdim=True))
        in_turns = inner.mean(4, keepdim=True).mean(3).mean((2, 3))
        return gated, in_turns, inner.mean(3).mean(1)

    inputs = torch.randn(2, 3, 4, 5, 6), torch.randn(3, 3, 7, 2, 3)
    ops = assert_one_program_each(compile_model(average), average, inputs, crossings)
    assert [op for op in ops if "pool" in op] == ["adaptive_avg_pool1d", "adaptive_avg_pool3d"]


def test_a_clamp_passes_on_the_layout_of_one_channel():
    model = nn.Sequential(nn.Conv2d(8, 1, 1), nn.Hardtanh(), nn.Conv2d(1, 4, 3)).eval()
    input = torch.randn(2, 8, 6, 7).to(memory_format=torch.channels_last)
    expected = model(input)
    with on_default_kernels():
        actual = primcache.optimize(model, compile=True)(input)
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_a_new_length_of_a_pooled_signal_takes_no_trace(crossings):
    pools = nn.MaxPool1d(2), nn.MaxPool1d((3,), 2, 1, 2, ceil_mode=True)
    model = nn.Sequential(nn.Conv1d(3, 4, 1), *pools, nn.Conv1d(4, 2, 1)).eval()
    inputs = [torch.randn(2, 3, length) for length in (40, 53, 78)]
    expected = [*map(model, inputs)]
    primcache.optimize(model, compile=True)
    with on_default_kernels():
        torch.testing.assert_close([*map(model, inputs)], expected, check_stride=True)
    assert (len(crossings), traces.blocks[model].made) == (3, 1)
