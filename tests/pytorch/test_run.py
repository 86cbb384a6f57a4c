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
from primcache.pytorch.run_builder import RunBuilder, StandIn


def viewed(value, view):
    return value.viewed(view) if isinstance(value, StandIn) else view(value)


def block(call, input, bias, first, second):
    """Four calls, with a view between two of them. Returns a view and a whole result."""
    hidden = call(LINEAR, (input, first, None, None), ("relu",))
    halves = call(LINEAR, (hidden, second, bias, input), (None,))
    normed = call(
        LAYER_NORM, (viewed(halves, lambda it: it.view(2, -1, 8)[1]), None, None), ((8,), 1e-5)
    )
    return [
        viewed(normed, lambda it: it.T[1:]),
        call(LINEAR, (normed, first, None, None), ("relu6",)),
    ]


class Block:
    def __init__(self, rows=6):
        self.weights = primcache.pack(torch.randn(24, 8)), primcache.pack(torch.randn(8, 24))
        self.tensors = [torch.randn(rows, 8), torch.randn(8)]
        builder = RunBuilder(torch.get_num_threads(), keeps_to_onednn=True)
        stand_ins = [builder.given(tensor) for tensor in self.tensors]
        self.built = builder.finish(block(builder.call, *stand_ins, *self.weights))

    def run(self, *tensors):
        return self.built(tensors or self.tensors, [*self.weights, self.weights[0]])

    def assert_like_single_calls(self, actual, *tensors):
        expected = block(dispatch.call, *tensors or self.tensors, *self.weights)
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
    builder, before = RunBuilder(torch.get_num_threads(), keeps_to_onednn=True), primcache.stats()
    input = builder.given(torch.randn(6, 16))
    with pytest.raises(Unsupported):
        builder.call(LAYER_NORM, (input.viewed(alter), None, None), ((8,), 1e-5))
    assert (primcache.stats() - before).calls == 0


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 4)), max_size=20))
def test_blocks_that_are_alive_together_never_overlap(sizes_and_spans):
    blocks = [
        arena.Lifetime(size, at, at + span) for at, (size, span) in enumerate(sizes_and_spans)
    ]
    offsets, total = arena.lay_out(blocks)
    placed = list(zip(offsets, blocks, strict=True))
    assert all(offset % 64 == 0 and offset + block.size <= total for offset, block in placed)
    for (begin, early), (other, late) in combinations(placed, 2):
        assert early.last < late.first or begin + early.size <= other or other + late.size <= begin


def test_a_chain_needs_room_for_two_blocks():
    assert arena.lay_out([arena.Lifetime(640, at, at + 1) for at in range(9)])[1] == 2 * 640


def test_a_thread_keeps_its_arena_up_to_the_bound():
    with arena.borrow(1000) as first, arena.borrow(1000) as nested:
        assert nested is not first
    with arena.borrow(arena.KEPT_BYTES + 1) as large:
        assert len(large) > arena.KEPT_BYTES
    with arena.borrow(10) as again:
        assert again is first
