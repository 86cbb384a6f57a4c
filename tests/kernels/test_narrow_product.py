"""Packed weights at a lower precision, held to their stated bounds against float64."""

import math
import pickle
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_bits
from support.dense import (
    STEEPEST_SLOPE,
    activations,
    assert_product,
    assert_same_specials,
    assert_within,
    by_torch,
    misaligned,
    poisoned_results,
)
from support.outcomes import ISAS, in_our_kernel, on_route, with_features

import primcache
from primcache.core import native

rows = st.integers(1, 9) | st.sampled_from([17, 70, 131])
sizes = st.integers(1, 5) | st.sampled_from([16, 63, 64, 65, 130, 400])
dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])
INT8_KERNELS = [
    *ISAS,
    *(f"{isa} vnni" for isa in ISAS if native.features(isa).has_byte_dot),
    "int8-onednn",
]


@contextmanager
def on_kernel(name, calls=1):
    """One build of our int8 kernel, or oneDNN's product, which gives the same sums without VNNI."""
    isa, _, vnni = name.partition(" ")
    is_ours = isa in ISAS
    features = with_features(*["VNNI"] * bool(vnni)) if is_ours else with_features("AMX")
    kernel = in_our_kernel("int8" if is_ours else name, calls)
    with on_route(isa if is_ours else "fastest"), features, kernel, poisoned_results():
        yield


@st.composite
def layers(draw, dtype):
    """With outlier channels, rows and columns of zeros, and sizes that fill no block."""
    count, inner, columns = draw(rows), draw(sizes), draw(sizes)
    input, weight = torch.randn(count, inner), torch.randn(columns, inner) / 8
    input[:, draw(st.integers(0, inner - 1))] *= draw(st.sampled_from([1, 300]))
    weight[:, draw(st.integers(0, inner - 1))] *= draw(st.sampled_from([1, 20]))
    input[count - 1] *= draw(st.sampled_from([1, 0, 1e-3]))
    weight[0] *= draw(st.sampled_from([1, 0]))
    if draw(st.booleans()):
        input, weight = input.abs(), weight.abs()
    weight = weight.T.contiguous().T if draw(st.booleans()) else weight
    input = draw(st.sampled_from([torch.clone, misaligned, lambda x: x.T.contiguous().T]))(
        input.to(dtype)
    )
    bias = torch.randn(columns).to(dtype) if draw(st.booleans()) else None
    residual = torch.randn(count, columns).to(dtype) if draw(st.booleans()) else None
    return input, weight.to(dtype), bias, {"residual": residual, "activation": draw(activations)}


def block_norms(input, weight):
    """The blocks of 64 inputs, and the product of the largest norms of a row's and a column's."""
    blocks = -(-input.shape[-1] // 64)
    padded = (F.pad(each.double(), (0, 64 * blocks - each.shape[-1])) for each in (input, weight))
    of_rows, of_columns = (
        each.unflatten(-1, (blocks, 64)).norm(dim=-1).amax(-1) for each in padded
    )
    return blocks, torch.outer(of_rows, of_columns)


def in_float64(input, weight, bias=None, residual=None, activation=None):
    operands = [None if each is None else each.double() for each in (input, weight, bias, residual)]
    return by_torch("linear", *operands[:3], residual=operands[3], activation=activation)


@pytest.mark.parametrize("kernel", INT8_KERNELS)
@given(dtypes.flatmap(layers))
def test_int8_is_within_its_bound(kernel, layer):
    input, weight, bias, fused = layer
    with on_kernel(kernel):
        actual = primcache.linear(input, primcache.pack(weight, precision="int8"), bias, **fused)
    assert actual.dtype == input.dtype
    blocks, norms = block_norms(input, weight)
    slope = STEEPEST_SLOPE if fused["activation"] else 1
    assert_within(actual, in_float64(input, weight, bias, **fused), slope * blocks * norms / 12)


@pytest.mark.parametrize("kernel", INT8_KERNELS)
@pytest.mark.parametrize(("inner", "outlier"), [(40, 1), (384, 1), (384, 300), (4100, 30)])
def test_the_usual_error_of_int8_is_far_smaller(kernel, inner, outlier):
    input, weight = torch.randn(50, inner), torch.randn(90, inner)
    input[:, 7] *= outlier
    with on_kernel(kernel):
        actual = primcache.linear(input, primcache.pack(weight, precision="int8"))
    blocks, norms = block_norms(input, weight)
    errors = (actual - in_float64(input, weight)) / (blocks**0.5 * norms)
    assert errors.square().mean().sqrt() < 1 / 400


@pytest.mark.parametrize("kernel", INT8_KERNELS)
@pytest.mark.parametrize("inner", [64, 60_000])
def test_no_sum_saturates(kernel, inner):
    """Each rotates to all ones, or to one value: the extremes of the integers, of either sign."""
    spikes = torch.zeros(inner).index_fill(0, torch.arange(0, inner, 64), 1)
    both = torch.stack([spikes, -spikes, torch.ones(inner), -torch.ones(inner)])
    with on_kernel(kernel):
        actual = primcache.linear(both, primcache.pack(both, precision="int8"))
    exact = in_float64(both, both)
    assert (actual - exact).abs().le(0.03 * torch.outer(*[both.norm(dim=1)] * 2)).all()


@pytest.mark.parametrize("kernel", INT8_KERNELS)
@pytest.mark.parametrize("activation", [None, "relu", "sigmoid"])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_a_row_with_a_special_value_has_no_finite_number_and_disturbs_no_other(
    kernel, activation, special
):
    input, packed = torch.randn(9, 130), primcache.pack(torch.randn(21, 130), precision="int8")
    spoilt = input.clone()
    spoilt[4, 129] = special
    with on_kernel(kernel, 2):
        sound, actual = (
            primcache.linear(x, packed, activation=activation) for x in (input, spoilt)
        )
    assert not actual[4].isfinite().any()
    actual[4] = sound[4]
    assert_same_bits(actual, sound)


@pytest.mark.parametrize("kernel", INT8_KERNELS)
def test_a_row_depends_on_no_other_and_zeros_give_the_bias(kernel):
    input, bias = torch.randn(70, 100) * torch.logspace(-30, 30, 70)[:, None], torch.randn(33)
    input[5] = 0
    packed = primcache.pack(torch.randn(33, 100), precision="int8")
    with on_kernel(kernel, 5):
        together = primcache.linear(input, packed, bias)
        for row in (0, 5, 40, 69):
            assert_same_bits(primcache.linear(input[row], packed, bias), together[row])
    assert torch.equal(together[5], bias)


def test_onednns_int8_product_builds_a_fixed_set_of_kernels_and_the_same_weights():
    weight = torch.randn(70, 100)
    ours, theirs = (primcache.pack(weight, precision="int8") for _ in range(2))
    with on_kernel("int8-onednn", 32):
        for count in range(129, 161):
            primcache.linear(torch.randn(count, 100), theirs)
        assert len(native._kernels_in_use) < 16
    assert_same_bits(theirs.unpack(), ours.unpack())


@given(dtypes.flatmap(layers))
def test_every_int8_kernel_gives_the_same_bits(layer):
    input, weight, bias, fused = layer
    packed, results = primcache.pack(weight, precision="int8"), []
    for kernel in INT8_KERNELS:
        with on_kernel(kernel):
            results.append(primcache.linear(input, packed, bias, residual=fused["residual"]))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("uses_dot", sorted({False, native.features(None).has_bfloat16_dot}))
@given(layers(torch.bfloat16))
def test_a_bfloat16_layer_with_and_without_the_dot_product(uses_dot, layer):
    input, weight, bias, fused = layer
    features, packed = with_features(*["AVX512-BF16"] * uses_dot), primcache.pack(weight)
    with on_route(ISAS[-1]), features, in_our_kernel("16-bit", 2), poisoned_results():
        actual = primcache.linear(input, packed, bias, **fused)
        last = {**fused, "residual": None if fused["residual"] is None else fused["residual"][-1]}
        assert_same_bits(primcache.linear(input[-1], packed, bias, **last), actual[-1])
    assert_product(
        actual, "linear", input, weight, bias, length=input.shape[1], check_format=False, **fused
    )


@given(layers(torch.float32), st.sampled_from(ISAS))
def test_bfloat16_is_the_float32_product_with_rounded_weights(layer, isa):
    input, weight, bias, fused = layer
    packed = primcache.pack(weight, precision="bfloat16")
    with on_route(isa), in_our_kernel("16-bit"), poisoned_results():
        actual = primcache.linear(input, packed, bias, **fused)
    rounded = weight.bfloat16().float()
    assert torch.equal(packed.unpack(), rounded)
    assert_product(
        actual, "linear", input, rounded, bias, length=input.shape[1], check_format=False, **fused
    )


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_bfloat16_has_special_values_where_float32_does(special):
    input, weight = torch.randn(7, 33), torch.randn(19, 33)
    input[2, 32] = weight[18, 0] = special
    with in_our_kernel("16-bit"):
        actual = primcache.linear(input, primcache.pack(weight, precision="bfloat16"))
    assert_same_specials(actual, F.linear(input, weight))


@pytest.mark.parametrize(("precision", "share"), [("bfloat16", 0.5), ("int8", 0.26)])
def test_what_a_packed_weight_tells(precision, share):
    weight = torch.randn(256, 512)
    packed = primcache.pack(weight, precision=precision)
    before = packed.unpack()
    assert (packed.precision, packed.dtype, packed.nbytes) == (precision, torch.float32, 0)
    assert 0 < (before - weight).norm() < 0.015 * weight.norm()
    primcache.linear(torch.randn(512), packed)
    assert 0 < packed.nbytes <= share * weight.nbytes
    assert_same_bits(packed.unpack(), before)
    assert primcache.pack(packed) is packed
    assert primcache.pack(primcache.pack(weight), precision=precision).precision == precision
    assert primcache.pack(weight).precision is None


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_keeping_to_onednn_never_changes_the_precision(precision):
    input, packed = torch.randn(3, 70), primcache.pack(torch.randn(20, 70), precision=precision)
    with primcache.override(route="onednn"), primcache.record() as recording:
        assert torch.equal(primcache.linear(input, packed), F.linear(input, packed.unpack()))
    assert [(event.outcome, event.reason) for event in recording.events] == [
        ("fallback", "unimplemented")
    ]
    refused = pytest.raises(primcache.FallbackError, match=precision)
    with primcache.override(route="onednn", strict=True), refused:
        primcache.linear(input, packed)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_call_that_needs_gradients_uses_the_plain_weight(precision):
    input, weight = torch.randn(3, 70, requires_grad=True), torch.randn(20, 70)
    result = primcache.linear(input, primcache.pack(weight, precision=precision))
    torch.testing.assert_close(result, F.linear(input, weight))
    torch.testing.assert_close(torch.autograd.grad(result.sum(), input)[0][0], weight.sum(0))


def test_a_compiled_function_keeps_the_precision():
    input, packed = torch.randn(3, 70), primcache.pack(torch.randn(20, 70), precision="int8")
    compiled = torch.compile(
        lambda x: primcache.linear(x, packed), backend="aot_eager", fullgraph=True
    )
    compiled(input)
    with in_our_kernel("int8", 2):
        assert_same_bits(compiled(input), primcache.linear(input, packed))


def test_a_filter_keeps_its_dtype_under_int8():
    weight = torch.randn(8, 4, 3)
    packed = primcache.pack(weight, precision="int8")
    assert packed.precision is None
    assert torch.equal(packed.unpack(), weight)


@pytest.mark.parametrize(
    ("weight", "precision", "message"),
    [
        (torch.ones(2, 2), "fp8", "got 'fp8'"),
        (torch.ones(2, 2).double(), "int8", "got torch.float64"),
    ],
)
def test_a_precision_that_cannot_be_is_refused(weight, precision, message):
    with pytest.raises(ValueError, match=message):
        primcache.pack(weight, precision=precision)


def test_a_stored_pickle_of_format_2_opens():
    """Never regenerate the file: users hold ones like it."""
    stored = (Path(__file__).parents[1] / "data" / "packed_weight_format_2.pickle").read_bytes()
    packed = pickle.loads(stored)
    new = primcache.pack(torch.arange(12.0).reshape(3, 4), precision="int8")
    for each in (packed, pickle.loads(pickle.dumps(new))):
        assert each.precision == "int8"
        assert_same_bits(each.unpack(), new.unpack())
