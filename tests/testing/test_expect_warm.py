import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import primcache
from primcache.observe.events import FALLBACK_REASONS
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
    weight = primcache.pack(torch.randn(64, 64))
    primcache.linear(torch.zeros(41, 64), weight)
    with expect_warm() as recording:
        primcache.linear(torch.zeros(42, 64), weight)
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
    [
        {"min_calls": -1},
        {"min_calls": 0.5},
        {"build_ms": float("nan")},
        {"fallbacks": "dtype"},
        {"fallbacks": ["dtpye"]},
        {"repairs": -1},
        {"gradients": "no"},
    ],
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


def test_the_reasons_that_can_be_allowed_are_the_manuals():
    manual = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    table = manual.partition("| reason | when |")[2].partition("\n\n")[0]
    cells = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert set(re.findall("`(.+?)`", cells)) == set(FALLBACK_REASONS)


def test_numpys_scalars_are_taken_as_arguments():
    with expect_warm(np.int64(1), np.float32(0), repairs=np.uint8(0), gradients=np.True_):
        primcache.softmax(torch.zeros(2))


@pytest.mark.heavy
@torch.no_grad()
def test_a_new_trace_fails_although_it_builds_nothing():
    torch.compiler.reset()
    model = torch.compile(lambda x: primcache.softmax(x), backend="primcache", dynamic=True)
    model(torch.zeros(4, 8))
    with expect_warm():
        model(torch.zeros(5, 9))
    with pytest.raises(AssertionError, match="no new trace by Dynamo, got 1") as error:
        expect_warm()(model)(torch.zeros(1, 9))
    assert "building and packing" not in str(error.value)
    assert re.search(f"TORCH_LOGS=recompiles.*\n  at {__file__}:.*1, ", str(error.value))
    with expect_warm():
        model(torch.zeros(1, 7))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(partial(nn.Linear, 8, 8), (3, 8)), (partial(nn.Conv1d, 8, 8, 3), (1, 8, 5))],
)
def test_weights_that_gradients_keep_unpacked_fail(layer, shape):
    model, batch = primcache.optimize(nn.Sequential(layer()).eval()), torch.zeros(shape)
    with torch.no_grad(), ThreadPoolExecutor(1) as pool:
        model(batch)
        with expect_warm():
            model(batch)
        pool.submit(model, batch).result()  # Grad mode belongs to a thread.
        with pytest.raises(AssertionError, match="layers that gradients keep unpacked") as error:
            expect_warm()(lambda: pool.submit(model, batch).result())()
    assert "torch.inference_mode()" in str(error.value)
    with expect_warm(gradients=True):
        model(batch).sum()


def test_gradients_of_a_callers_own_weight_pass():
    call = partial(primcache.linear, torch.zeros(3, 8), torch.ones(8, 8, requires_grad=True))
    call()
    with expect_warm():
        assert call().requires_grad


def test_calls_that_are_repaired_again_and_again_fail():
    primcache.configure(route="onednn")  # Our own relu needs no repair.

    def serve(calls, **options):
        with expect_warm(**options):
            for _ in range(calls):
                primcache.relu(torch.tensor([torch.nan, 1.0]))

    primcache.relu(torch.ones(2))
    serve(1)
    serve(3, repairs=3)
    with pytest.raises(AssertionError, match=r"to be repaired, got 3\. .*Keep NaN") as error:
        serve(3)
    assert re.search(f"relu hit at {__file__}:\\d+: repaired", str(error.value))


def test_a_warm_up_covers_a_pools_threads():
    primcache.configure(route="onednn")  # Here each new shape builds a kernel.
    requests = [torch.zeros(2, length) for length in range(2, 90)]
    with ThreadPoolExecutor(2) as pool:
        with primcache.warming_up():
            with primcache.warming_up():
                primcache.configure(strict=True)
            list(pool.map(primcache.softmax, requests))
        with expect_warm(len(requests)), expect_no_misses():
            list(pool.map(primcache.softmax, requests))
        with primcache.record() as afterwards:
            list(pool.map(primcache.softmax, [torch.zeros(2, it) for it in range(90, 130)]))
    assert afterwards.events[-1].reason == "dynamic"


@pytest.mark.parametrize("guard", [expect_warm, expect_no_misses])
def test_a_files_name_stays_text(guard):
    primcache.configure(route="onednn")
    code = compile("primcache.softmax(torch.zeros(2, 3))", "a\x1b[2J\nb.py", "exec")
    with pytest.raises(AssertionError) as error, guard():
        exec(code)
    assert r"at a\x1b[2J\nb.py:1" in str(error.value)
    assert "\x1b" not in str(error.value)


@pytest.mark.heavy
def test_a_new_trace_for_another_backend_fails_too():
    torch.compiler.reset()
    model = torch.compile(lambda x: primcache.softmax(x), backend="eager")
    model(torch.zeros(4, 8))
    expect_warm()(model)(torch.zeros(4, 8))
    with pytest.raises(AssertionError, match="no new trace by Dynamo, got 1"):
        expect_warm()(model)(torch.zeros(5, 8))
