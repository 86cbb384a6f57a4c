"""What was packed or pickled on one instruction set computes on every other."""

import itertools
import pickle
from pathlib import Path

import pytest
import torch
from support.comparison import assert_same_bits
from support.outcomes import ISAS, in_our_kernel, on_route, with_features
from support.small_models import assert_same
from torch import nn

import primcache
from primcache.core.formats import WeightFormat
from primcache.core.steps import Matrix
from primcache.pytorch.tensors import dtype_of

DATA = Path(__file__).parents[1] / "data"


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


@pytest.mark.parametrize("isa", ISAS)
@torch.no_grad()
def test_the_models_that_releases_stored_compute_at_every_width(isa):
    with on_route(isa), primcache.record() as recording:
        model, input, expected = torch.load(
            DATA / "optimized_model_format_1.pt", weights_only=False
        )
        assert_same(model(input), expected)
        models, input, results = torch.load(
            DATA / "optimized_model_format_2.pt", weights_only=False
        )
        for model, expected in zip(models, results, strict=True):
            assert_same(model(input), expected)
    assert len(recording.events) > 4
    assert all(event.impl for event in recording.events)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("format", "tolerance"), [(1, 0), (2, 0.02)])
def test_the_weights_that_releases_stored_compute_at_every_width(isa, format, tolerance):
    with on_route(isa), primcache.record() as recording:
        packed = pickle.loads((DATA / f"packed_weight_format_{format}.pickle").read_bytes())
        actual = primcache.linear(torch.eye(packed.shape[1]), packed)
    plain = torch.arange(12.0).reshape(3, 4)
    assert (actual.T - plain).norm() <= tolerance * plain.norm()
    assert [bool(event.impl) for event in recording.events] == [True]


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("dtype", "inputs_side_by_side"), [(torch.float32, 1), (torch.bfloat16, 2), (torch.float16, 1)]
)
def test_a_floating_weight_has_the_same_bytes_at_every_width(isa, dtype, inputs_side_by_side):
    """Stored models hold these bytes. The pickle of format 2 pins those of int8."""
    weight = torch.randn(21, 37).to(dtype)
    format = WeightFormat.of_matrix(Matrix(dtype_of(dtype), *weight.shape), 1)
    with on_route(isa):
        actual = primcache.pack(weight)._buffer(format)
    padded = nn.functional.pad(weight, (0, 37 % (4 // dtype.itemsize), 0, 11))
    panels = padded.view(2, 16, -1, inputs_side_by_side).transpose(1, 2)
    assert torch.equal(actual, panels.flatten().view(torch.uint8))
