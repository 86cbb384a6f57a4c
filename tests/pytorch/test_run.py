import math
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_bits
from support.dense import misaligned
from support.outcomes import in_onednn

import primcache
from primcache.core.errors import Unsupported
from primcache.ops.normalization import LAYER_NORM
from primcache.ops.products import LINEAR
from primcache.pytorch import arena, dispatch
from primcache.pytorch.run_builder import RunBuilder
from primcache.pytorch.template import Route


def block(call, view, input, bias, first, second):
    """Four calls, with a view between two of them. Returns a view and a whole result."""
    hidden = call(LINEAR, (input, first, None, None), ("relu",))
    halves = call(LINEAR, (hidden, second, bias, input), (None,))
    half = view(lambda it: it.view(2, -1, 8)[1], halves)
    normed = call(LAYER_NORM, (half, None, None), ((8,), 1e-5))
    return [
        view(lambda it: it.T[1:], normed),
        call(LINEAR, (normed, first, None, None), ("relu6",)),
    ]


def as_given(*call):
    return call


def builder_and_call(keeps_to_onednn):
    builder = RunBuilder(Route(torch.get_num_threads(), keeps_to_onednn))
    return builder, lambda *call: builder.call(as_given, call, {})


class Block:
    def __init__(self, rows=6, precision=None):
        weights = torch.randn(24, 8), torch.randn(8, 24)
        self.weights = [primcache.pack(weight, precision=precision) for weight in weights]
        self.tensors = [torch.randn(rows, 8), torch.randn(8)]
        self.route = "fastest" if precision else "onednn"
        builder, call = builder_and_call(keeps_to_onednn=not precision)
        terms = *map(builder.given, self.tensors), *(each._operand for each in self.weights)
        self.template = builder.finish(block(call, builder.view, *terms))
        self.built = self.template.run_for(self.tensors)

    def run(self, *tensors):
        return self.built(tensors or self.tensors, [*self.weights, self.weights[0]])

    def assert_like_single_calls(self, actual, *tensors):
        operands = *(tensors or self.tensors), *self.weights
        with primcache.override(route=self.route):
            expected = block(dispatch.call, lambda view, base: view(base), *operands)
        for ours, single in zip(actual, expected, strict=True):
            assert_same_bits(ours, single)
            assert ours.stride() == single.stride()


@pytest.mark.parametrize("rows", [2, 6, 300])
def test_each_call_has_its_outcome_and_the_bits_that_it_gives_alone(rows):
    calls = Block(rows)
    with in_onednn(8) as recording:
        first, second = calls.run(), calls.run()
    assert [event.outcome for event in recording.events] == ["miss"] * 4 + ["hit"] * 4
    assert all(event.exec_ms > 0 for event in recording.events)
    calls.assert_like_single_calls(first)
    calls.assert_like_single_calls(second)


def test_results_outlive_the_next_run():
    calls = Block()
    first = calls.run()
    calls.run(torch.randn(6, 8), torch.randn(8))
    calls.assert_like_single_calls(first)


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_special_values_are_repaired_between_calls(special):
    calls = Block()
    input, bias = torch.randn(7, 8)[1:], misaligned(torch.randn(8))
    input[4, 2] = special
    with in_onednn(4):
        actual = calls.run(input, bias)
    assert actual[1].isnan().all(-1).tolist() == [False, True, False]
    calls.assert_like_single_calls(actual, input, bias)


def test_holds_no_plan_of_its_own():
    calls = Block()
    calls.run()
    primcache.configure(capacity=0)
    with in_onednn(4) as recording:
        actual = calls.run()
    assert {event.reason for event in recording.events} == {"disabled"}
    calls.assert_like_single_calls(actual)


def test_threads_share_a_run():
    calls = Block(64)
    inputs = [(torch.randn(64, 8), torch.randn(8)) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tensors: calls.run(*tensors), inputs))
    for actual, tensors in zip(results, inputs, strict=True):
        calls.assert_like_single_calls(actual, *tensors)


@pytest.mark.parametrize(
    "alter", [lambda x: x[:, ::2], lambda x: x[:, :8].clone(), lambda x: x[:0, :8]]
)
def test_a_call_that_needs_torch_is_refused_and_not_counted(alter):
    (builder, call), before = builder_and_call(keeps_to_onednn=True), primcache.stats()
    input = builder.given(torch.randn(6, 16))
    with pytest.raises(Unsupported):
        call(LAYER_NORM, (builder.view(alter, input), None, None), ((8,), 1e-5))
    assert (primcache.stats() - before).calls == 0


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 4)), max_size=20))
def test_tensors_that_are_alive_together_never_share_a_block(sizes_and_spans):
    tensors = [
        arena.Lifetime(size, at, at + span) for at, (size, span) in enumerate(sizes_and_spans)
    ]
    placed = list(zip(arena.assign_blocks(tensors), tensors, strict=True))
    for (block, early), (other, late) in combinations(placed, 2):
        assert early.last < late.first or block != other


def test_a_chain_needs_two_blocks():
    assert set(arena.assign_blocks([arena.Lifetime(640, at, at + 1) for at in range(9)])) == {0, 1}


@pytest.mark.parametrize("precision", [None, "bfloat16", "int8"])
def test_a_template_serves_other_sizes_with_the_keys_of_single_calls(precision):
    calls = Block(precision=precision)
    for rows in (10, 2, 300, 8):
        tensors = torch.randn(rows, 8), torch.randn(8)
        calls.built = calls.template.run_for(tensors)
        with primcache.record() as recording:
            calls.assert_like_single_calls(calls.run(*tensors), *tensors)
        told = [(event.key, event.operands, event.impl) for event in recording.events]
        assert told[:4] == told[4:]
        assert all(
            event.impl.startswith("primcache:") == bool(precision) for event in recording.events
        )


def test_a_template_refuses_sizes_that_were_equal_only_by_chance():
    builder, call = builder_and_call(keeps_to_onednn=False)
    first, second = (builder.given(torch.randn(4, 4)) for _ in range(2))
    turned = builder.view(lambda it: it.view(4, -1), first)
    norms = [call(LAYER_NORM, (each, None, None), ((4,), 1e-5)) for each in (first, second)]
    template = builder.finish(norms)
    assert turned.number == first.number
    assert template.run_for([torch.randn(4, 4), torch.randn(4, 4)])
    assert template.run_for([torch.randn(4, 4), torch.randn(5, 4)]) is None
    assert template.run_for([torch.randn(5, 4), torch.randn(5, 4)]) is None


def test_a_thread_keeps_its_arena_up_to_the_bound():
    with arena.borrow(1000) as first, arena.borrow(1000) as nested:
        assert nested is not first
    with arena.borrow(arena.KEPT_BYTES + 1) as large:
        assert len(large) > arena.KEPT_BYTES
    with arena.borrow(10) as again:
        assert again is first
