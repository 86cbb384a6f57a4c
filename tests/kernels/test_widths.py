"""What was packed or pickled on one instruction set computes on every other."""

import itertools
import pickle

import pytest
import torch
from support.comparison import assert_same_bits
from support.outcomes import ISAS, in_our_kernel, on_route, with_features
from torch import nn

import primcache


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
@torch.no_grad()
def test_a_frozen_model_opens_at_every_width(precision):
    def frozen():
        torch.manual_seed(1)
        layers = nn.Conv2d(5, 37, 3), nn.Flatten(), nn.Linear(37 * 4, 70)
        return primcache.optimize(nn.Sequential(*layers), precision=precision, freeze=True)

    input = torch.randn(3, 5, 4, 4)
    for written, read in itertools.permutations(ISAS, 2):
        with on_route(written):
            model = frozen()
            model(input)
            stored = pickle.dumps(model)
        with on_route(read), primcache.record() as recording:
            expected = frozen()(input)
            assert_same_bits(pickle.loads(stored)(input), expected)
            assert_same_bits(model(input), expected)
        assert all(event.impl for event in recording.events)


@torch.no_grad()
def test_a_frozen_int8_weight_keeps_its_bits_through_every_layout():
    layer = primcache.optimize(nn.Linear(100, 64), precision="int8", freeze=True)
    input = torch.randn(5, 100)
    expected = layer(input)
    for _ in range(2):
        with with_features("AMX"), in_our_kernel("int8-onednn", 2):
            assert_same_bits(layer(input), expected)
            assert_same_bits(pickle.loads(pickle.dumps(layer))(input), expected)
        for isa in ISAS:
            with on_route(isa), with_features(), in_our_kernel("int8"):
                assert_same_bits(layer(input), expected)


@pytest.mark.parametrize("isa", ISAS)
def test_bfloat16_precision_never_rounds_a_float32_input(isa):
    def product(row, weights):
        packed = primcache.pack(torch.tensor([weights]), precision="bfloat16")
        return primcache.linear(torch.tensor([row]), packed).item()

    with on_route(isa), in_our_kernel("16-bit", 2):
        assert product([1000.0, 1001.0], [-1.0, 1.0]) == 1
        assert product([3.4e38], [1e-3]) == pytest.approx(3.4e35, rel=2**-8)
