"""The values on which raw oneDNN, or a careless kernel of ours, and torch part ways."""

import math
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.outcomes import ISAS, in_our_kernel, on_route
from support.pointwise import (
    BINARY,
    EVERY_ROUTE,
    NAMES,
    ROUTES,
    SOFTMAXES,
    UNARY,
    Call,
    plain_call,
    poisoned,
    routed,
)

from primcache.testing import strategies

SWEEP_STEP = 1021 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 65521
VARIANTS = [
    *((name, {}) for name in UNARY),
    *(("leaky_relu", {"negative_slope": slope}) for slope in (0, 1e-45, -2.0, 1e10)),
    *(("elu", {"alpha": alpha}) for alpha in (0, -16, 16)),
    ("gelu", {"approximate": "tanh"}),
    *(("softplus", {"beta": beta}) for beta in (0.5, -0.5, -3, 1e4)),
    *(("softplus", {"beta": beta, "threshold": 200}) for beta in (1, -2)),
    ("softplus", {"threshold": 17}),
    ("hardtanh", {"min_val": 0.1, "max_val": 0.1}),
]
BEYOND_ONEDNN = [
    ("softplus", {"threshold": 1}),
    ("softplus", {"beta": 0.01}),
    ("elu", {"alpha": 1000.0}),
]
EDGES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, 3.4e38, -3.4e38, 1.0, 88.5, -99.0]


def check_in_place_and_not(call):
    answer = call.answer()
    first, *others = call.operands
    for route in EVERY_ROUTE:
        out = poisoned(torch.empty_like(answer.eager))
        with routed(route, call, answer):
            call.run(out=out)
        answer.check(out)
        with routed(route, call, answer):
            result = call._replace(operands=(first.clone(), *others)).in_place()
        answer.check(result)


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "keywords"), VARIANTS, ids=str)
def test_sweep_over_float32_bit_patterns(name, keywords):
    values = torch.arange(-(2**31), 2**31, SWEEP_STEP).to(torch.int32).view(torch.float32)
    # One special value has a whole call repaired, which would hide the faults of its neighbours.
    for part in values.chunk(64):
        check_in_place_and_not(Call(name, (part,), keywords))


@pytest.mark.parametrize(("name", "keywords"), VARIANTS, ids=str)
def test_each_edge_on_its_own(name, keywords):
    for edge in [*EDGES, 88.72283, 88.72284, -87.4, torch.finfo().max, torch.finfo().min]:
        check_in_place_and_not(Call(name, (torch.full((64,), edge),), keywords))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("name", "keywords"), VARIANTS, ids=str)
def test_every_16_bit_pattern(name, keywords, dtype):
    if keywords.get("negative_slope", 0) > torch.finfo(dtype).max:
        keywords = {"negative_slope": torch.finfo(dtype).max}  # torch would take a larger one
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for part in (values[values.isfinite()], values[values.isinf()].repeat(32), values):
        check_in_place_and_not(Call(name, (part,), keywords))


@pytest.mark.parametrize("name", BINARY)
def test_each_pair_of_edges(name):
    for first in EDGES:
        for second in EDGES:
            operands = torch.full((19,), first), torch.full((19,), second)
            check_in_place_and_not(Call(name, operands, {}))


@pytest.mark.parametrize("name", ["add", "sub"])
def test_scaled_sum_that_cancels(name):
    other = torch.randn(1000) * torch.logspace(0, 8, 1000)
    sign = -1 if name == "add" else 1
    check_in_place_and_not(Call(name, (sign * 0.3 * other, other), {"alpha": 0.3}))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e-40])
def test_one_special_value_in_any_threads_share(name, value):
    shape = (67, 307)
    count = math.prod(shape)
    for position in (0, count // 3, count // 2 + 40, count - 1):
        for which in range(1 + (name in BINARY)):
            operands = torch.rand(2, *shape) + 0.5
            operands[which].view(-1)[position] = value
            check_in_place_and_not(plain_call(name, *operands))


def test_repair_reaches_every_slice_of_a_permuted_result():
    x = torch.randn(700, 900).T
    x[::97, ::89] = math.nan
    check_in_place_and_not(plain_call("relu", x))


@given(st.sampled_from(NAMES), st.integers(1, 4), st.data(), ROUTES)
def test_large_tensors_on_any_number_of_threads(name, threads, data, route):
    torch.set_num_threads(threads)
    shape = data.draw(st.sampled_from([(36411,), (3, 17001), (259, 131), (9, 67, 64)]))
    tensors = strategies.tensors(shape, special=True, broadcast=False)
    call = plain_call(name, data.draw(tensors), data.draw(tensors))
    answer = call.answer()
    with routed(route, call, answer):
        answer.check(call.run())
    with routed(route, call, answer):
        answer.check(call.in_place(), check_format=False)


@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("length", [1, 2, 16, 37])
def test_softmax_rows_of_edges(name, dim, length):
    for fill in EDGES:
        for odd_one in EDGES:
            scores = torch.randn(2, length, length)
            row = scores[1].select(2 - dim, 0)
            row.fill_(fill)[-1] = odd_one
            check_in_place_and_not(Call(name, (scores,), {"dim": dim}))


@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.parametrize("scale", [0.01, 1, 30, 1e4])
@pytest.mark.parametrize("length", [1000, 50_000])
def test_long_softmax_rows(name, scale, length):
    check_in_place_and_not(plain_call(name, torch.randn(3, length) * scale + 50))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("name", "keywords"), VARIANTS + BEYOND_ONEDNN, ids=str)
def test_our_kernel_has_every_function_on_a_tensor_with_gaps(name, keywords, isa):
    values = torch.arange(-(2**31), 2**31, SWEEP_STEP).to(torch.int32).view(torch.float32)
    values = torch.cat([values, torch.tensor(EDGES)]).repeat_interleave(2)[::2]
    call = Call(name, (values,), keywords)
    with on_route(isa), in_our_kernel("pointwise"):
        call.answer().check(call.run())


def test_all_zeros_do_not_pass_for_a_long_softmax():
    answer = plain_call("softmax", torch.zeros(1_000_000)).answer()
    with pytest.raises(AssertionError, match="elements differ"):
        answer.check(torch.zeros(1_000_000))
