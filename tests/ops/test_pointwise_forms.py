"""Every softmax, activation and elementwise operator, in every form, against torch."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support.comparison import assert_matches, assert_same_bits, bits, bytes_around
from support.outcomes import on_route
from support.pointwise import (
    BINARY,
    DTYPES,
    EVERY_ROUTE,
    FLOATS,
    NAMES,
    ROUTES,
    Call,
    calls,
    keywords_for,
    plain_call,
    poisoned,
    routed,
)
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import primcache
from primcache.testing import strategies

every_operator = pytest.mark.parametrize("name", NAMES)


def tensors_of(call):
    return [operand for operand in call.operands if isinstance(operand, torch.Tensor)]


def check_out_of_place(call, route):
    try:
        answer = call.answer()
    except (RuntimeError, TypeError, ValueError) as error:
        with on_route(route), pytest.raises(type(error)):
            call.run()
        return
    before = [(bits(operand), operand._version) for operand in tensors_of(call)]
    with routed(route, call, answer):
        result = call.run()
    answer.check(result)
    for operand, (values, version) in zip(tensors_of(call), before, strict=True):
        assert torch.equal(bits(operand), values)
        assert operand._version == version


def check_write(call, answer, destination, route, write):
    around, version, strides = bytes_around(destination), destination._version, destination.stride()
    with routed(route, call, answer) as recording:
        assert write() is destination
    answer.check(destination, check_format=False)
    assert destination._version > version
    assert destination.stride() == strides
    assert torch.equal(bytes_around(destination), around)
    return recording.events[0]


@every_operator
@given(data=st.data(), route=ROUTES)
def test_plain_form(name, data, route):
    check_out_of_place(data.draw(calls(name)), route)


@given(st.sampled_from(NAMES + BINARY * 3), st.data(), ROUTES)
def test_type_promotion(name, data, route):
    for _ in range(3):
        check_out_of_place(data.draw(calls(name, DTYPES)), route)


@given(st.sampled_from(NAMES), st.data(), ROUTES)
def test_empty_tensors(name, data, route):
    check_out_of_place(data.draw(calls(name, min_side=0)), route)


@every_operator
@given(data=st.data(), route=ROUTES, by_keyword=st.booleans())
def test_in_place_form(name, data, route, by_keyword):
    call = data.draw(calls(name, writable=True))
    answer = call.answer()
    destination = call.operands[0]
    assume(answer.eager.dtype == destination.dtype)
    event = check_write(call, answer, destination, route, lambda: call.in_place(by_keyword))
    assert event.outcome == "fallback" or (event.outcome, event.reason) == ("bypass", "inplace")


@every_operator
@given(data=st.data(), route=ROUTES)
def test_out_form(name, data, route):
    call = data.draw(calls(name, min_side=data.draw(st.sampled_from([1, 1, 1, 0]))))
    answer = call.answer()
    out = data.draw(strategies.tensors(answer.eager.shape, answer.eager.dtype, broadcast=False))
    event = check_write(call, answer, poisoned(out), route, lambda: call.run(out=out))
    assert event.outcome != "bypass" or event.reason == "dynamic"


# A kernel is chosen by the dtype, the attributes and each layout together. Drawn one by one, a
# given combination comes up too rarely, so the commonest ones are all gone through.
DESTINATIONS = {
    "contiguous": lambda dtype: torch.zeros(4, 8, dtype=dtype),
    "left half": lambda dtype: torch.zeros(4, 16, dtype=dtype)[:, :8],
    "every other row": lambda dtype: torch.zeros(8, 8, dtype=dtype)[::2],
    "every other column": lambda dtype: torch.zeros(4, 16, dtype=dtype)[:, ::2],
    "transposed": lambda dtype: torch.zeros(8, 4, dtype=dtype).T,
}


def ordinary_operands(dtype):
    return (torch.rand(2, 4, 8) + 0.5).to(dtype).unbind()


@every_operator
def test_contiguous_operands_reach_every_kind_of_destination_on_every_route(name):
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        call = plain_call(name, *ordinary_operands(dtype))
        answer = call.answer()
        for route in EVERY_ROUTE:
            for make in DESTINATIONS.values():
                out = poisoned(make(dtype))
                check_write(call, answer, out, route, lambda c=call, o=out: c.run(out=o))


class Subclass(torch.Tensor):
    pass


def negated_view(tensor):
    return torch._neg_view(-tensor)


OBSTACLES = {
    "dtype": ("dtype", torch.Tensor.double, nullcontext),
    "subclass": ("subclass", lambda tensor: tensor.as_subclass(Subclass), nullcontext),
    "negative bit": ("layout", negated_view, nullcontext),
    "function mode": ("tracing", torch.clone, BaseTorchFunctionMode),
    "dispatch mode": ("tracing", torch.clone, lambda: FlopCounterMode(display=False)),
    "forward mode": ("autograd", torch.clone, torch.autograd.forward_ad.dual_level),
}


def check_fallback_writes(call, reason, context=nullcontext):
    expected = call.eager().as_subclass(torch.Tensor)
    for make in DESTINATIONS.values():
        out = poisoned(make(expected.dtype))
        around = bytes_around(out)
        with primcache.record() as recording, context():
            call.run(out=out)
        assert [(each.outcome, each.reason) for each in recording.events] == [("fallback", reason)]
        assert torch.equal(out, expected), call
        assert torch.equal(bytes_around(out), around)


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_fallback_reaches_every_kind_of_destination(obstacle):
    reason, convert, context = OBSTACLES[obstacle]
    for name in NAMES:
        call = plain_call(name, *map(convert, ordinary_operands(torch.float32)))
        check_fallback_writes(call, reason, context)


def test_a_fallback_for_an_attribute_reaches_every_kind_of_destination():
    call = Call("div", ordinary_operands(torch.float32), {"rounding_mode": "floor"})
    check_fallback_writes(call, "unimplemented")


@pytest.mark.parametrize("kind", DESTINATIONS)
def test_a_compiled_call_reaches_every_kind_of_destination(kind):
    input, out = torch.randn(4, 8), poisoned(DESTINATIONS[kind](torch.float32))
    call = Call("gelu", (input,), {})
    torch.compiler.reset()
    compiled = torch.compile(lambda: primcache.gelu(input, out=out), backend="aot_eager")
    check_write(call, call.answer(), out, "onednn", compiled)


@every_operator
@given(data=st.data(), route=ROUTES)
def test_overlapping_views(name, data, route):
    count = 3 if name in BINARY else 2
    _, views = data.draw(strategies.overlapping_views(dtype=FLOATS, count=count, special=True))
    out, *operands = views
    keywords = data.draw(keywords_for(name, out.dim(), without=("dtype",)))
    if name in BINARY and data.draw(st.booleans()):
        call = Call(name, (out, operands[0]), keywords)
        check_write(call, call.answer(), out, route, call.in_place)
    else:
        call = Call(name, tuple(operands), keywords)
        check_write(call, call.answer(), out, route, lambda: call.run(out=out))


@given(st.sampled_from(NAMES), st.data(), ROUTES)
def test_empty_out_is_resized_like_a_new_result(name, data, route):
    call = data.draw(calls(name))
    answer = call.answer()
    out = torch.empty(0, dtype=answer.eager.dtype)
    with routed(route, call, answer):
        assert call.run(out=out) is out
    answer.check(out)


@given(st.sampled_from(NAMES), st.data(), ROUTES)
def test_cache_state_and_bypass_settings_never_change_a_bit(name, data, route):
    call = data.draw(calls(name, st.just(torch.float32), writable=True))

    def results(**changes):
        first, *others = call.operands
        copy = torch.empty_strided(first.shape, first.stride()).copy_(first)
        with on_route(route), primcache.override(**changes):
            return torch.stack([call.run(), call._replace(operands=(copy, *others)).in_place()])

    primcache.clear()
    cold = results()
    assert_same_bits(results(), cold)
    assert_same_bits(results(bypass_inplace="ops"), cold)
    assert_same_bits(results(bypass_inplace="never"), cold)
    assert_same_bits(results(bypass_dynamic="always"), cold)
    primcache.configure(capacity=0)
    disabled = results()
    primcache.configure(capacity=1024)
    assert_same_bits(disabled, cold)


@pytest.mark.parametrize("route", ["fastest", "onednn"])
def test_out_may_be_an_operand_with_other_strides_on_a_dimension_of_one(route):
    out, other = torch.randn(1, 2, 7), torch.randn(1, 2, 7)
    expected = torch.minimum(out, other)
    with primcache.override(route=route):
        primcache.minimum(out.as_strided((1, 2, 7), (0, 7, 1)), other, out=out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("route", ["fastest", "onednn"])
def test_alpha_is_not_rounded_to_16_bits(route):
    input, other = torch.tensor([-5.09375] * 40).bfloat16(), torch.tensor(20.0).bfloat16()
    with primcache.override(route=route):
        actual = primcache.add(input, other, alpha=0.3)
    assert_matches(actual, input.add(other, alpha=0.3), input.double() + 6)
