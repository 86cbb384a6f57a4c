import math
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches, assert_same_bits, assert_same_format, in_float64
from support.dense import assert_same_specials, misaligned, poisoned_results
from support.outcomes import ISAS, in_our_kernel, on_route

import primcache
from primcache.ops.normalization import MODEL_RMS_NORM
from primcache.pytorch.dispatch import call

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")

every_build = pytest.mark.parametrize("isa", ISAS)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
sides = st.integers(1, 5) | st.sampled_from([8, 17, 33])
specials = st.sampled_from([math.nan, math.inf, -math.inf, 3e38, 1e25, 0.0])


@contextmanager
def ran_in(name, isa, calls=1):
    with on_route(isa), in_our_kernel(name, calls), poisoned_results():
        yield


@st.composite
def tensors(draw, shape, dtype):
    """In any order of dimensions, and with or without gaps."""
    dims = list(range(len(shape)))
    order = draw(st.sampled_from([dims, [0, *dims[2:], *dims[1:2]]]) | st.permutations(dims))
    sizes, gapped = [shape[dim] for dim in order], draw(st.integers(-3, len(shape) - 1))
    stored = torch.randn([size * (1 + (at == gapped)) for at, size in enumerate(sizes)]).to(dtype)
    if gapped >= 0:
        stored = stored[(slice(None),) * gapped + (slice(None, None, 2),)]
    return stored.permute([order.index(dim) for dim in dims])


@st.composite
def rms_calls(draw, most_dims=3):
    shape, dtype = draw(st.lists(sides, min_size=1, max_size=4)), draw(dtypes)
    shape[-1] = draw(st.sampled_from([shape[-1], 70]))
    last = shape[-draw(st.integers(1, most_dims)) :]
    weight = draw(st.none() | tensors(last, dtype) | tensors(last, draw(dtypes)))
    return draw(tensors(shape, dtype)), last, weight, draw(st.sampled_from([1e-6, 0.1, None]))


@st.composite
def group_calls(draw):
    groups, dtype = draw(st.integers(1, 4)), draw(dtypes)
    shape = [draw(st.integers(2, 3)), groups * draw(sides), *draw(st.lists(sides, max_size=2))]
    shape += draw(st.sampled_from([[], [], [2]]))
    parameters = st.none() | tensors(shape[1:2], draw(st.sampled_from([dtype, torch.float32])))
    eps = draw(st.sampled_from([1e-5, 0.1]))
    return draw(tensors(shape, dtype)), groups, draw(parameters), draw(parameters), eps


def assert_rms_norm(actual, input, shape, weight=None, eps=None):
    exact = F.rms_norm(input.double(), shape, in_float64(weight), 2**-23 if eps is None else eps)
    assert_matches(actual, F.rms_norm(input, shape, weight, eps), exact)


def assert_group_norm(actual, *arguments):
    """Against float64 alone, as eager's own error grows with the mean."""
    assert_same_format(actual, F.group_norm(*arguments))
    exact = F.group_norm(arguments[0].double().contiguous(), *map(in_float64, arguments[1:]))
    torch.testing.assert_close(actual, exact.to(actual.dtype))


@every_build
@given(rms_calls())
def test_any_rms_norm(isa, arguments):
    with ran_in("rms_norm", isa):
        actual = primcache.rms_norm(*arguments)
    assert_rms_norm(actual, *arguments)


@every_build
@given(rms_calls(most_dims=1), st.sampled_from(["torch", "llama", "gemma"]))
def test_each_style_of_a_models_rms_norm(isa, arguments, style):
    input, _, weight, eps = arguments
    with ran_in("rms_norm", isa):
        actual = call(MODEL_RMS_NORM, (input, weight), (eps or 1e-5, style))
    eager = MODEL_RMS_NORM.reference(input, weight, eps or 1e-5, style)
    assert_same_format(actual, eager)
    # The value that Llama rounds may lie on the other side of a tie.
    rtol = 2 * torch.finfo(input.dtype).eps + 1e-6
    torch.testing.assert_close(actual, eager, rtol=rtol, atol=1e-5)


@every_build
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_styles_round_where_transformers_does(isa, dtype):
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    input = torch.randn(64, 96).to(dtype)
    for style, kind in ("llama", LlamaRMSNorm), ("gemma", GemmaRMSNorm):
        layer = kind(96, eps=1e-6).to(dtype).requires_grad_(False)
        layer.weight.normal_()
        with ran_in("rms_norm", isa):
            actual = call(MODEL_RMS_NORM, (input, layer.weight), (1e-6, style))
        assert (actual != layer(input)).float().mean() < 0.002


@every_build
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1.0, 1e15, 1e30])
def test_rms_norm_of_long_rows_of_any_size(isa, size):
    input = (torch.rand(3, 300_001) + 1) * size
    with ran_in("rms_norm", isa):
        actual = primcache.rms_norm(input, [300_001], eps=1e-36)
    assert_rms_norm(actual, input, [300_001], eps=1e-36)


@every_build
@given(rms_calls() | group_calls(), specials, st.sampled_from([0, 2]))
def test_special_values_land_where_eager_has_them(isa, arguments, special, operand):
    name = "rms_norm" if len(arguments) == 4 else "group_norm"
    tensor = arguments[0] if arguments[operand] is None else arguments[operand]
    tensor[(-1,) * tensor.dim()] = torch.tensor(special).to(tensor.dtype)
    with ran_in(name, isa):
        actual = getattr(primcache, name)(*arguments)
    assert_same_specials(actual, getattr(F, name)(*arguments))


def test_a_known_pattern_takes_other_rows_but_no_other_width():
    for rows in 3, 4:
        input = torch.randn(rows, 5, 6)
        for shape in [6], [5, 6]:
            with in_our_kernel("rms_norm"):
                assert_rms_norm(primcache.rms_norm(input, shape), input, shape)
    for sizes, shape in ((3, 5, 7), [6]), ((3, 4, 6), [5, 6]):
        with pytest.raises(RuntimeError, match="normalized_shape"):
            primcache.rms_norm(torch.randn(sizes), shape)


@every_build
@given(group_calls())
def test_any_group_norm(isa, arguments):
    repairs = primcache.stats().repairs
    with ran_in("group_norm", isa):
        actual = primcache.group_norm(*arguments)
    assert_group_norm(actual, *arguments)
    assert primcache.stats().repairs == repairs


@every_build
@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mean", [0, 1e3, -1e6])
def test_group_norm_is_accurate_far_from_zero_on_any_threads(isa, format, mean):
    input = (torch.randn(3, 12, 61, 67) + mean).contiguous(memory_format=format)
    input[:, :, 0, 0] = mean + 50
    arguments, results = (input, 3, *torch.randn(2, 12)), []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        with ran_in("group_norm", isa):
            results.append(primcache.group_norm(*arguments))
        assert_same_bits(results[-1], results[0])
    assert_group_norm(results[0], *arguments)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last])
def test_group_norm_of_a_constant_without_eps_is_as_in_eager(format):
    input = torch.ones(2, 4, 3, 3).contiguous(memory_format=format)
    assert_same_specials(primcache.group_norm(input, 2, eps=0), F.group_norm(input, 2, eps=0))


@pytest.mark.parametrize(("name", "second"), [("rms_norm", [6]), ("group_norm", 2)])
def test_odd_addresses_autocast_and_the_route_that_has_no_kernel(name, second):
    input, weight = torch.randn(4, 6), torch.randn(6)
    ours, eager = getattr(primcache, name), getattr(F, name)
    with torch.autocast("cpu"), in_our_kernel(name):
        actual = ours(misaligned(input), second, misaligned(weight))
        torch.testing.assert_close(actual, eager(input, second, weight))
    with primcache.override(route="onednn"), primcache.record() as recording:
        assert_same_bits(ours(input, second, weight), eager(input, second, weight))
    assert [event.reason for event in recording.events] == ["unimplemented"]
    with primcache.override(route="onednn", strict=True), pytest.raises(primcache.FallbackError):
        ours(input, second, weight)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("rms_norm", (torch.ones(2, 3), [2])),
        ("rms_norm", (torch.ones(2, 3), [])),
        ("rms_norm", (torch.ones(2, 3), 3.0)),
        ("rms_norm", (torch.ones(2, 3), [3], torch.ones(1))),
        ("rms_norm", (torch.ones(2, 3), [3], None, "1")),
        ("rms_norm", (torch.ones(2, 3).long(), [3])),
        ("group_norm", (torch.ones(4), 2)),
        ("group_norm", (torch.ones(1, 2), 2)),
        ("group_norm", (torch.ones(2, 4), 3)),
        ("group_norm", (torch.ones(2, 4), 0)),
        ("group_norm", (torch.ones(2, 4), 2.0)),
        ("group_norm", (torch.ones(2, 4), 2, torch.ones(2))),
        ("group_norm", (torch.ones(2, 4), 2, torch.ones(4).half())),
    ],
)
def test_an_invalid_call_raises_as_in_eager(name, arguments):
    with pytest.raises((RuntimeError, TypeError, ValueError, ZeroDivisionError)) as by_eager:
        getattr(F, name)(*arguments)
    with pytest.raises(by_eager.type):
        getattr(primcache, name)(*arguments)
