import math
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import dense
from support.comparison import assert_matches, assert_same_format, in_float64
from support.outcomes import ISAS, assert_ran_in_onednn, in_onednn, in_our_kernel, on_route

import primcache
from primcache.testing.strategies import shapes, tensors

dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
ROUTES = ["onednn", "fastest", *ISAS]


@contextmanager
def routed(route, dtype=torch.float32):
    """Asserts whose kernel runs. Ours stands in where oneDNN has none for the dtype."""
    is_onednn = route == "onednn" and dtype in dense.DTYPES
    kernel = in_onednn() if is_onednn else in_our_kernel("layer_norm")
    with nullcontext() if route == "onednn" else on_route(route), kernel, dense.poisoned_results():
        yield


def assert_normalised(actual, input, shape, weight=None, bias=None, eps=1e-5):
    """Each moment may lose one float32 rounding for each of a row's `length` elements.

    That moves an element by ``length * 2**-24 * |weight| * (|z| + mean|input| / deviation)``.
    """
    assert_same_format(actual, F.layer_norm(input, shape, weight, bias, eps))
    input, weight, bias = map(in_float64, (input, weight, bias))
    dims = list(range(-len(shape), 0))
    deviation = (input.var(dims, correction=0, keepdim=True) + eps).sqrt()
    size = F.layer_norm(input, shape, eps=eps).abs() + input.abs().mean(dims, True) / deviation
    rounding = math.prod(shape) * 2.0**-24 * size * (1 if weight is None else weight.abs())
    dense.assert_within(actual, F.layer_norm(input, shape, weight, bias, eps), rounding)


@pytest.mark.parametrize("route", ROUTES)
@given(
    st.data(),
    shapes(max_rank=3, max_elements=40),
    shapes(min_rank=1, max_rank=3, max_elements=800),
    dtypes,
    st.sampled_from([1e-5, 1e-12, 0.5]),
)
def test_any_layer_norm(route, data, leading, shape, dtype, eps):
    input = data.draw(tensors(leading + shape, dtype))
    parameter = st.none() | tensors(shape, data.draw(st.sampled_from([dtype, torch.float32])))
    arguments = (input, shape, data.draw(parameter), data.draw(parameter), eps)
    with routed(route, dtype):
        result = primcache.layer_norm(*arguments)
    assert_normalised(result, *arguments)


@pytest.mark.parametrize("route", ROUTES)
@given(st.data(), st.integers(1, 5), dense.sides, dtypes)
def test_special_values_spread_as_in_eager(route, data, rows, length, dtype):
    input = data.draw(tensors((rows, length), dtype, special=True))
    with routed(route, dtype):
        result = primcache.layer_norm(input, (length,))
    dense.assert_same_specials(result, F.layer_norm(input, (length,)))


@pytest.mark.parametrize("length", [768, 5000])
@pytest.mark.parametrize("spread", [0, 0.01])
def test_a_row_far_from_zero_is_as_accurate_as_in_eager(spread, length):
    input = 1000.1 + spread * torch.randn(2, length)
    with in_onednn():
        result = primcache.layer_norm(input, (length,))
    assert_matches(result, F.layer_norm(input, (length,)))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("length", [768, 5000])
@pytest.mark.parametrize("spread", [0, 0.01])
def test_our_kernel_loses_nothing_on_a_row_far_from_zero(spread, length, isa):
    input = 1000.1 + spread * torch.randn(2, length)
    with routed(isa):
        result = primcache.layer_norm(input, (length,))
    torch.testing.assert_close(result, F.layer_norm(input.double(), (length,)).float())


def test_a_resized_call_must_still_end_in_the_shape():
    weight = torch.randn(6)
    for rows in (3, 4):
        input = torch.randn(rows, 6)
        with routed("fastest"):
            result = primcache.layer_norm(input, (6,), weight)
        assert_normalised(result, input, (6,), weight)
    for length, other in ((7, weight), (7, torch.randn(7)), (6, torch.randn(7))):
        with pytest.raises(RuntimeError):
            primcache.layer_norm(torch.randn(5, length), (6,), other)


@pytest.mark.parametrize("route", ROUTES)
def test_misaligned_operands(route):
    input, weight, bias = map(dense.misaligned, (torch.randn(3, 40), *torch.randn(2, 40)))
    with routed(route):
        result = primcache.layer_norm(input, (40,), weight, bias)
    assert_normalised(result, input.clone(), (40,), weight.clone(), bias.clone())


@pytest.mark.parametrize(
    "arguments",
    [
        ((3,),),
        ((),),
        (4,),
        ((4.0,),),
        ((1, 3, 4),),
        ((4,), torch.ones(1, 4)),
        ((4,), None, torch.ones(3)),
        ((4,), torch.ones(4, dtype=torch.float64)),
        ((4,), None, None, "small"),
        ((4,), None, None, 1e-5 + 0j),
    ],
    ids=str,
)
def test_an_invalid_call_raises_what_torch_raises(arguments):
    primcache.layer_norm(torch.ones(3, 4), (4,))
    with pytest.raises((RuntimeError, TypeError)) as expected:
        F.layer_norm(torch.ones(3, 4), *arguments)
    with pytest.raises(expected.type):
        primcache.layer_norm(torch.ones(3, 4), *arguments)


def largest_error(result, input):
    return (result - F.layer_norm(input.double(), input.shape[-1:])).abs().max()


@pytest.mark.parametrize("route", ["fastest", "onednn", *ISAS])
@pytest.mark.parametrize("length", [100, 1024, 1025, 4099, 2**16 + 31, 2**20])
def test_the_error_is_near_eagers_at_every_length(length, route, monkeypatch):
    """Adding one value over and over rounds the same way each time."""
    monkeypatch.delattr(torch, "isclose")  # without which no repair can put things right
    chosen = on_route(route)
    two_values = 0.7 * torch.randint(2, (3, length))
    with chosen, primcache.record() as recording:
        for input in (two_values, two_values + 2, torch.randn(3, length)):
            eagers = max(largest_error(F.layer_norm(input, (length,)), input), 2.0**-23)
            assert largest_error(primcache.layer_norm(input, (length,)), input) <= 4 * eagers
    for event in recording.events:
        if route == "onednn":
            assert_ran_in_onednn(event)
        else:
            assert event.impl == "primcache:layer_norm"


@given(
    st.data(),
    st.integers(1, 5),
    st.integers(1025, 2100),
    dtypes,
    st.sampled_from(ISAS),
    st.booleans(),
)
def test_any_long_rows(data, rows, length, dtype, isa, by_onednn):
    input = data.draw(tensors((rows, length), dtype))
    parameter = st.none() | tensors((length,), dtype)
    arguments = (input, (length,), data.draw(parameter), data.draw(parameter))
    with on_route(isa), routed("onednn" if by_onednn else isa, dtype):
        result = primcache.layer_norm(*arguments)
    assert_normalised(result, *arguments)


@pytest.mark.parametrize("special", dense.SPECIALS)
@pytest.mark.parametrize("position", [0, -1])
@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_a_special_value_in_a_long_row_spreads_as_in_eager(special, position, route):
    input = torch.randn(3, 1031)
    input[1, position] = special
    with routed(route):
        result = primcache.layer_norm(input, (1031,))
    assert_matches(result, F.layer_norm(input, (1031,)))
