from functools import partial

import pytest
import torch
from torch import nn

import primcache
from primcache.testing import expect_no_misses, expect_warm, guards

DOUBLES = torch.zeros(2, 3, dtype=torch.float64)


def test_a_block_that_runs_too_few_plans_fails():
    with pytest.raises(AssertionError, match=r"at least 1 .* got 0"), expect_warm():
        pass
    with (
        pytest.raises(AssertionError, match=r"at least 1 .* got 0"),
        expect_warm(fallbacks=["dtype"]),
    ):
        primcache.softmax(DOUBLES)
    with pytest.raises(AssertionError, match=r"at least 2 .* got 1"), expect_warm(2):
        primcache.softmax(torch.zeros(2))
    with expect_warm(0):
        pass


def test_a_fallback_needs_its_reason_listed():
    with (
        pytest.raises(AssertionError, match="'dtype', got 1") as error,
        expect_warm(0, 0, ["empty"]),
    ):
        primcache.softmax(DOUBLES)
    assert f"softmax fallback:dtype at {__file__}:" in str(error.value)
    with expect_warm(0, fallbacks=iter(["dtype"])):
        primcache.softmax(DOUBLES)


@pytest.mark.parametrize(
    ("settings", "operator", "verdict"),
    [
        ({}, primcache.softmax, "miss:cold"),
        ({}, primcache.softmax_, "bypass:inplace"),
        ({"bypass_dynamic": "always"}, primcache.softmax, "bypass:dynamic"),
        ({"capacity": 0}, primcache.softmax, "bypass:disabled"),
    ],
)
def test_building_fails_under_every_outcome(settings, operator, verdict):
    primcache.configure(route="onednn", **settings)
    with pytest.raises(AssertionError, match=verdict) as error, expect_warm() as recording:
        operator(torch.zeros(2, 3))
    assert str(recording.report()) in str(error.value)
    with expect_warm(build_ms=float("inf")):
        operator(torch.zeros(2, 4))


def test_new_shapes_that_build_nothing_pass():
    with expect_warm(101) as recording:
        for length in range(2, 102):
            primcache.softmax_(torch.zeros(2, length))
        primcache.softmax(torch.zeros(2, 3))
    assert recording.events[-1].outcome == "miss"


def test_a_new_row_count_on_a_shared_kernel_passes():
    primcache.configure(route="onednn")
    weight = torch.randn(64, 64)
    primcache.linear(torch.zeros(40, 64), weight)
    with expect_warm() as recording:
        primcache.linear(torch.zeros(41, 64), weight)
    assert recording.events[0].outcome == "miss"


def test_packing_fails_a_hit():
    def call():
        primcache.linear(torch.zeros(3, 64), primcache.pack(torch.ones(64, 64)))

    call()
    with pytest.raises(AssertionError, match=r"linear hit at .*first use"), expect_warm():
        call()


def test_a_plain_weight_is_no_packing_but_the_report_names_it():
    image, weight = torch.zeros(1, 96, 5, 5), torch.ones(96, 96, 3, 3)
    primcache.conv2d(image, weight)
    with expect_warm(3) as recording:
        for _ in range(3):
            primcache.conv2d(image, weight)
    assert "plain-weights" in str(recording.report())


def test_packing_outside_any_call_fails():
    model = nn.Sequential(nn.Linear(64, 64)).eval()
    with pytest.raises(AssertionError, match="ms of packing"), expect_warm(0):
        primcache.optimize(model, freeze=True)


@pytest.mark.parametrize("guard", [expect_warm, expect_no_misses])
def test_a_guard_sees_beyond_its_recordings_limit(guard, monkeypatch):
    monkeypatch.setattr(guards, "record", partial(primcache.record, limit=2))
    primcache.configure(route="onednn")
    primcache.softmax(torch.zeros(2, 3))

    def serve(last):
        with guard():
            for length in (3, 3, 3, last):
                primcache.softmax(torch.zeros(2, length))

    serve(3)
    with pytest.raises(AssertionError, match="omitted-calls"):
        serve(4)


@pytest.mark.parametrize(
    "bad",
    [{"min_calls": -1}, {"min_calls": 0.5}, {"build_ms": float("nan")}, {"fallbacks": "dtype"}],
)
def test_bad_arguments_are_refused_before_the_block(bad):
    with (
        pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"),
        expect_warm(**bad),
    ):
        pytest.fail("the block ran")


def test_the_blocks_own_exception_is_not_masked():
    with pytest.raises(KeyError), expect_warm():
        raise KeyError
