"""Random graphs over random sequences of sizes, against eager."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from support.comparison import assert_same_bits
from torch import nn

import primcache

SEEDS = 200 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 6


def heads(rows):
    return rows.unflatten(-1, (2, 4)).transpose(1, 2)


def attend(layer, x, y):
    mixed = F.scaled_dot_product_attention(heads(layer(x)), heads(y), heads(y))
    return mixed.transpose(1, 2).reshape(*x.shape)


def rotate(layer, x, _):
    x, angles = layer(x), x[:1]
    return x * angles + torch.cat((-x[..., 4:], x[..., :4]), -1) * angles


def swap_halves(layer, x, _):
    low, high = layer(x).chunk(2, -1)
    return torch.cat((high, low), -1)


def convolve(layer, x, _):
    return F.relu(layer(F.gelu(layer(x.transpose(1, 2))))).transpose(1, 2)


def convolve_images(layer, x, _):
    images = layer(x.permute(2, 0, 1)[None].contiguous())
    both = torch.cat((layer(images)[:, :3], images[:, 3:]), 1)
    return (layer(both) + images).flatten(2).transpose(1, 2).reshape(x.shape)


def linear():
    return nn.Linear(8, 8)


# Each takes two tensors of batch by length by 8, whose lengths may differ, and gives another.
MOVES = [
    (linear, lambda layer, x, _: F.gelu(layer(x)) + x),
    (lambda: nn.LayerNorm(8), lambda layer, x, _: layer(x * 0.5)),
    (linear, attend),
    (linear, rotate),
    (linear, swap_halves),
    (linear, lambda layer, x, y: torch.cat((y, layer(x), y, x, y), 1)),
    (linear, lambda layer, x, _: layer(x)[:, ::2]),
    (linear, lambda layer, x, _: layer(layer(x)[:, 1:])),
    (linear, lambda layer, x, y: layer(x)[:, -2:] * layer(y[:, :1].sum(1, keepdim=True))),
    (linear, lambda layer, x, _: layer(layer(x).transpose(0, 1)).transpose(0, 1)),
    (linear, lambda layer, x, _: layer(layer(x).flatten(0, 1)).view(x.shape)),
    (linear, lambda layer, x, _: layer(x)[:, None].expand(-1, 2, -1, -1).flatten(1, 2)),
    (linear, lambda layer, x, _: layer(x).cumsum(1).tanh_()),
    (lambda: nn.Conv1d(8, 8, 3, padding=1), convolve),
    (lambda: nn.Conv2d(8, 8, 3, padding=1), convolve_images),
]


class RandomGraph(nn.Module):
    def __init__(self, draw):
        super().__init__()
        makers, self.moves = zip(*draw.sample(MOVES, 4), strict=True)
        self.layers = nn.ModuleList(make() for make in makers)
        self.reads = [(draw.randrange(at + 1, at + 2), draw.randrange(at + 2)) for at in range(4)]
        self.other_output = draw.randrange(2, 5)

    def forward(self, *values):
        for layer, move, (x, y) in zip(self.layers, self.moves, self.reads, strict=True):
            values += (move(layer, values[x], values[y]),)
        return values[-1], values[self.other_output]


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(SEEDS))
@torch.no_grad()
def test_a_random_graph_gives_eagers_results_and_layouts(crossings, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = RandomGraph(draw).eval()
    # Sizes that coincide come first, so that it is they that are traced.
    sizes = [(8, 8, 8), *([draw.randint(2, 40) for _ in "bxy"] for _ in range(6))]
    sizes += [[draw.choice((0, 1, 1, 5)) for _ in "bxy"], (3, 3, 3)]
    cases = []
    for batch, *lengths in sizes:
        inputs = [torch.randn(batch, length, 8) for length in lengths]
        try:
            cases.append((inputs, model(*inputs)))
        except RuntimeError:
            cases.append((inputs, None))

    primcache.optimize(model, compile=True)
    for inputs, expected in cases:
        if expected is None:
            with pytest.raises(RuntimeError):
                model(*inputs)
            continue
        crossings.clear()
        for ours, eagers in zip(model(*inputs), expected, strict=True):
            torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-4)
            assert ours.is_contiguous() == eagers.is_contiguous()
        assert crossings or not all(tensor.numel() for tensor in (*inputs, *expected))


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(8, 24), nn.Linear(24, 8), nn.LayerNorm(8)

    def forward(self, input):
        halves = self.second(F.relu(self.first(input))) + input
        return self.norm(halves.view(2, -1, 8)[1]).T[1:]


@pytest.mark.parametrize("route", ["fastest", "onednn"])
@torch.no_grad()
def test_steps_are_keyed_counted_repaired_and_bypassed_as_calls_are(crossings, route):
    primcache.configure(route=route, bypass_dynamic="never")
    plain = Chain()
    model = primcache.optimize(Chain(), compile=True)
    model.load_state_dict(plain.state_dict())
    for rows in (6, 300, 10):
        input = torch.randn(rows, 8)
        with primcache.record() as recording:
            first = model(input)
            model(torch.randn(rows, 8))
            with torch.profiler.profile():  # which makes single calls
                assert_same_bits(model(input), first)
        told = [(it.op, it.key, it.operands, it.impl, it.site) for it in recording.events]
        assert told[:3] == told[3:6] == told[6:]
        assert [event.outcome for event in recording.events] == ["miss"] * 3 + ["hit"] * 6
        assert all(it[3].startswith("primcache:") == (route == "fastest") for it in told)
    primcache.configure(capacity=0)
    input[7, 2] = math.inf
    with primcache.record() as recording:
        torch.testing.assert_close(model(input), plain(input), equal_nan=True)
    assert {event.reason for event in recording.events} == {"disabled"}
    assert crossings == [3] * 7
