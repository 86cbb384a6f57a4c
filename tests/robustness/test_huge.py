"""Tensors past 2^31 elements, and the largest that oneDNN is given.

Each tensor repeats one small block, so that every element can be checked against a small answer.
"""

import math
import resource

import pytest
import torch
import torch.nn.functional as F
from support.outcomes import in_onednn

import primcache

# The row count is odd, so an offset that wraps at a power of two lands on other values.
ROWS, COLUMNS = 1021, 1024
BLOCK_BYTES = ROWS * COLUMNS * 4
LARGEST_COUNT = (2**31 - 1) // BLOCK_BYTES


@pytest.fixture(autouse=True)
def stays_under_12_gib():
    yield
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 12 * 2**20


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def assert_each_block_is(blocks, expected, tolerance):
    torch.testing.assert_close(blocks[0], expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    for block in blocks[1:]:
        if not torch.equal(block, blocks[0]):
            torch.testing.assert_close(block, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "arguments"), [("relu", ()), long("mul", (3.0,)), long("softmax", (-1,))]
)
def test_past_two_to_the_31_elements(name, arguments):
    block = torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16)
    x = block.repeat(2**31 // block.numel() + 2, 1, 1)
    assert x.numel() > 2**31
    with primcache.override(route="onednn"), primcache.record() as recording:
        assert getattr(primcache, name + "_")(x, *arguments) is x
    (event,) = recording.events
    assert event.outcome == "fallback"
    assert event.reason in ("too-large", "dtype")
    assert_each_block_is(x, getattr(torch, name)(block, *arguments), tolerance=0)


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)) / math.prod(shape[1:])


def as_images(x):
    return x.view(-1, ROWS, 64, 16).permute(0, 3, 1, 2)


CALLS = {
    "softmax": lambda ops, x: ops.softmax(x, -1),
    "mish": lambda ops, x: ops.mish(x),
    "add": lambda ops, x: (torch if ops is F else ops).add(x, weights(COLUMNS)),
    "layer_norm": lambda ops, x: ops.layer_norm(x, (COLUMNS,)),
    "linear": lambda ops, x: ops.linear(x, weights(8, COLUMNS)),
    "bmm": lambda ops, x: (torch if ops is F else ops).bmm(
        x, weights(COLUMNS, 8).expand(len(x), -1, -1) / 100
    ),
    "conv2d": lambda ops, x: ops.conv2d(as_images(x), weights(8, 16, 3, 3), stride=2),
    "conv2d, channels first": lambda ops, x: ops.conv2d(
        x.view(-1, 16, 64, ROWS), weights(8, 16, 3, 3), stride=2
    ),
}


@pytest.mark.parametrize("name", [name if name == "softmax" else long(name) for name in CALLS])
@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_just_under_the_limit_runs_a_plan(name, route):
    block = torch.randn(1, ROWS, COLUMNS)
    x = block.repeat(LARGEST_COUNT, 1, 1)
    with primcache.override(route=route), primcache.record() as recording:
        result = CALLS[name](primcache, x)
    assert [event.outcome for event in recording.events] == ["miss"]
    assert_each_block_is(result, CALLS[name](F, block)[0], tolerance=1e-5)


@pytest.mark.long
def test_one_row_just_under_the_limit():
    x = torch.full((2**29 - 1,), -math.inf)
    x[[0, 2**28, -2, -1]] = 3.0
    with in_onednn():
        primcache.softmax_(x)
    assert x[[0, 2**28, -2, -1]].tolist() == [0.25] * 4
    assert x.count_nonzero() == 4


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_a_small_view_whose_strides_pass_32_bits(route):
    # Pages that are never touched take no memory.
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((2, 64), (2**31, 1))
    expected = x.normal_().relu()
    with primcache.override(route=route):
        assert torch.equal(primcache.relu_(x), expected)
