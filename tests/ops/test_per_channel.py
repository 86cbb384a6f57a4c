import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches, assert_same_bits
from support.images import RANKS, check, images
from support.outcomes import in_our_kernel, on_route
from support.pointwise import EVERY_ROUTE

import primcache
from primcache.testing import strategies

routes = pytest.mark.parametrize("route", EVERY_ROUTE)
ANY_RANK = strategies.tensors(strategies.shapes(min_rank=2)) | RANKS.flatmap(images)


def parameters(input, dtype=torch.float32):
    """A mean, a variance, a weight and a bias."""
    mean, variance, weight, bias = torch.randn(4, input.shape[1]).to(dtype)
    return [mean, variance.abs() + 0.5, weight, bias]


@routes
@given(ANY_RANK, st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_any_norm_by_running_statistics(route, input, is_wide, has_weight, has_bias, by_instance):
    mean, variance, weight, bias = parameters(input, torch.float32 if is_wide else input.dtype)
    arguments = mean, variance, weight if has_weight else None, bias if has_bias else None, False
    suits_instances = input.dim() > 2 and (has_weight or not is_wide)
    name = "instance_norm" if by_instance and suits_instances else "batch_norm"
    check(name, "per_channel", route, input, *arguments)


@routes
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("value", [math.nan, math.inf, 0.0, -1.0])
def test_special_parameters_of_a_batch_norm(route, step, value):
    input = torch.randn(2, 4, 20)[..., ::step]
    given = parameters(input)
    for channel, parameter in enumerate(given):
        parameter[channel] = value
    check("batch_norm", "per_channel", route, input, *given, eps=0.0)


@pytest.mark.parametrize("route", EVERY_ROUTE[1:])
@given(RANKS.flatmap(lambda rank: images(rank, least=3)), st.booleans())
def test_any_instance_norm(route, input, is_affine):
    affine = parameters(input)[2:] if is_affine else ()
    check("instance_norm", "group_norm", route, input, None, None, *affine)


@routes
@given(ANY_RANK | strategies.tensors(special=True), st.booleans())
def test_any_prelu(route, input, is_shared):
    weight = torch.randn(1 if is_shared or input.dim() < 2 else input.shape[1]).to(input.dtype)
    check("prelu", "per_channel", route, input, weight)


CALLS = {
    "batch_norm": lambda space, x, given, **out: space.batch_norm(x, *given, **out),
    "instance_norm": lambda space, x, given, **out: space.instance_norm(x, bias=given[0], **out),
    "prelu": lambda space, x, given, **out: space.prelu(x, given[0], **out),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shape", [(2, 5, 3), (3, 7, 41, 43)])
@pytest.mark.parametrize("layout", ["first", "last", "gaps"])
def test_in_place_is_a_bypass_and_reads_parameters_first(name, shape, layout):
    input = torch.randn(shape).repeat_interleave(2, -1)[..., ::2]
    if layout != "gaps":
        last = input.movedim(1, -1).contiguous().movedim(-1, 1)
        input = last if layout == "last" else input.contiguous()
    given = parameters(input)
    given[0] = input[0].flatten(1)[:, 0] if layout == "gaps" else input.as_strided(shape[1:2], (1,))
    expected = CALLS[name](F, input, given)
    with primcache.record() as recording:
        assert CALLS[name](primcache, input, given, out=input) is input
    assert [(it.outcome, it.reason) for it in recording.events] == [("bypass", "inplace")]
    assert_matches(input, expected, check_format=False)


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_in_place_with_a_nan(route):
    input, weight = torch.tensor([[-2.0, math.nan, 3.0]]), torch.tensor([0.5])
    expected = F.prelu(input, weight)
    with on_route(route), primcache.override(strict=True):
        assert_matches(primcache.prelu(input, weight, out=input), expected)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
@pytest.mark.parametrize("kind", ["tensor", "array", "compiled"])
def test_training_updates_the_statistics_by_torch(name, kind):
    input = torch.randn(3, 4, 5)
    theirs = parameters(input)
    ours = [each.clone() for each in theirs]
    expected, function = getattr(F, name)(input, *theirs, True), getattr(primcache, name)
    if kind == "compiled":
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    given = [each.numpy() if kind == "array" else each for each in ours]
    with primcache.record() as recording:
        torch.testing.assert_close((function(input, *given, True), ours), (expected, theirs))
    assert [it.outcome for it in recording.events] == ["fallback"] * (kind != "compiled")


def test_a_refused_call_leaves_the_statistics():
    input, mean, variance = torch.randn(3, 4), torch.zeros(4), torch.ones(4)
    with primcache.override(strict=True), pytest.raises(primcache.FallbackError):
        primcache.batch_norm(input, mean, variance, training=True)
    with pytest.raises(primcache.InplaceError):
        primcache.batch_norm(input, mean, variance, training=True, out=torch.empty(2))
    with pytest.raises(primcache.InplaceError, match="where it lies"):
        primcache.batch_norm(input, mean, np.ones(4, "float32")[::-1], training=True)
    assert_same_bits(torch.stack((mean, variance - 1)), torch.zeros(2, 4))


def test_statistics_of_the_wrong_lengths_are_refused():
    with pytest.raises(RuntimeError, match="running_mean should contain 4 elements"):
        primcache.batch_norm(torch.ones(3, 4), torch.ones(3), torch.ones(5))


def test_prelu_follows_autocast():
    input, weight = torch.randn(2, 3), torch.randn(3)
    with torch.autocast("cpu"), in_our_kernel("per_channel"):
        assert_matches(primcache.prelu(input, weight), F.prelu(input, weight))


def test_a_float16_batch_norm_under_bfloat16_autocast():
    operands = torch.randn(2, 3, 4).half(), torch.randn(3).half(), torch.ones(3).half()
    with torch.autocast("cpu", torch.bfloat16), in_our_kernel("per_channel"):
        torch.testing.assert_close(primcache.batch_norm(*operands), F.batch_norm(*operands))
