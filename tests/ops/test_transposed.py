import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.dense import assert_product, assert_same_specials, poisoned_results
from support.images import RANKS, each, images
from support.outcomes import ISAS, in_onednn, in_our_kernel, on_route, onednn_runs, with_features

import primcache
from primcache.ops import transposed
from primcache.pytorch.packing import PackedWeight
from primcache.pytorch.tensors import meta_of


@st.composite
def calls(draw, groups=(1,), for_onednn=False, is_depthwise=False):
    rank, count = draw(RANKS), draw(st.sampled_from(groups))
    channels = st.sampled_from([1] if is_depthwise else [1, 3, 8, 17]).map(
        lambda each: each * count
    )
    input = draw(images(rank, channels=channels, may_lack_batch=True, special=False))
    window, stride, dilation = (draw(each(rank, 1, most)) for most in (4, 3, 2))
    outputs = 1 if is_depthwise else draw(st.sampled_from([1, 5, 16, 70] if rank < 3 else [1, 5]))
    weight = torch.randn(input.shape[-rank - 1], outputs, *window).to(input.dtype)
    if draw(st.booleans()):
        weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    parts = list(zip(input.shape[-rank:], window, stride, dilation, strict=True))
    mosts = (min(((size - 1) * hop + (taps - 1) * gap) // 2, 4) for size, taps, hop, gap in parts)
    extras = stride if for_onednn else map(max, stride, dilation)
    options = {
        "stride": stride,
        "padding": tuple(draw(st.integers(0, most)) for most in mosts),
        "output_padding": tuple(draw(st.integers(0, bound - 1)) for bound in extras),
        "groups": count,
        "dilation": dilation,
    }
    bias = torch.randn(outputs * count).to(input.dtype) if draw(st.booleans()) else None
    return input, weight, bias, options


def assert_right(actual, input, weight, bias, options):
    name, length = f"conv_transpose{weight.dim() - 2}d", weight[:, 0].numel()
    assert_product(actual, name, input, weight, bias, length=length, **options)


def as_a_models(input, weight, bias, options):
    matrix = transposed.as_matrix(weight)
    packed = PackedWeight(lambda: matrix, meta_of(matrix), of_model=True)
    usual = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
    attributes = *transposed.attributes_of(**usual | options), *transposed.form_of(meta_of(weight))
    op = transposed.OF_MATRICES[weight.dim() - 3]
    return transposed.call_cast(op, (input, packed, bias), attributes)


@given(calls(groups=(1, 1, 2, 3), for_onednn=True), st.booleans())
def test_any_by_onednn(call, is_packed):
    *tensors, options = call
    if not onednn_runs(tensors[0].dtype):
        tensors = [None if tensor is None else tensor.float() for tensor in tensors]
    with in_onednn(), poisoned_results():
        if is_packed and options["groups"] == 1:
            actual = as_a_models(*tensors, options)
        else:
            actual = getattr(primcache, f"conv_transpose{tensors[1].dim() - 2}d")(
                *tensors, **options
            )
    assert_right(actual, *tensors, options)


@pytest.mark.parametrize("isa", ISAS)
@given(calls())
def test_any_of_a_model(isa, call):
    with on_route(isa), with_features("AVX2"), in_our_kernel("transposed"), poisoned_results():
        actual = as_a_models(*call)
    assert_right(actual, *call)


@pytest.mark.parametrize("isa", ISAS)
@given(calls(groups=(2, 3, 17, 70), is_depthwise=True), st.booleans())
def test_any_depthwise(isa, call, is_one_filter):
    input, weight, bias, options = call
    weight = weight[:1].expand_as(weight) if is_one_filter else weight
    function = getattr(primcache, f"conv_transpose{weight.dim() - 2}d")
    with on_route(isa), in_our_kernel("transposed"), poisoned_results():
        actual = function(input, weight, bias, **options)
    assert_right(actual, input, weight, bias, options)


@pytest.mark.parametrize(
    ("shape", "window", "options"),
    [
        ((3, 4, 701), (16,), {"stride": 8, "padding": 4}),
        ((2, 4, 71, 30), (4, 4), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((150, 4, 3, 3), (2, 5), {"stride": (5, 2)}),
    ],
)
def test_several_slabs(shape, window, options):
    call = torch.randn(shape), torch.randn(4, 48, *window), torch.randn(48), options
    with with_features("AVX2"), in_our_kernel("transposed"), poisoned_results():
        actual = as_a_models(*call)
    assert_right(actual, *call)


@pytest.mark.parametrize("route", ["onednn", "fastest"])
@pytest.mark.parametrize("operand", [0, 1])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_special_values_reach_only_their_own_windows(route, operand, value):
    operands, options = [torch.randn(1, 8, 6), torch.randn(8, 8, 3)], {"stride": 2, "padding": 1}
    operands[operand][0, 1, 2] = value
    with on_route(route), primcache.override(strict=True):
        actual = as_a_models(*operands, None, options)
    assert_same_specials(actual, F.conv_transpose1d(*operands, **options))
