"""What shares a plan, what must not, and how a miss is explained."""

import inspect
from contextlib import contextmanager

import pytest
import torch
from support.outcomes import assert_ran_in_onednn, onednn_runs
from support.pointwise import SOFTMAXES, Call, routed

import primcache
from primcache.core import native, settings


@pytest.fixture(autouse=True, params=["onednn", "fastest"])
def route(request, fresh_state):
    primcache.configure(route=request.param)
    return request.param


@contextmanager
def planned(calls=1):
    """Asserts that the block makes this many calls, and that each runs a plan of its route."""
    with primcache.record() as recording:
        yield recording
    assert len(recording.events) == calls
    for event in recording.events:
        if settings.process.route == "onednn" or event.op == "conv2d":
            assert_ran_in_onednn(event)
        else:
            assert event.impl.startswith("primcache:"), event
        assert event.outcome != "fallback", event


def event_of(function, *arguments, **keywords):
    with planned() as recording:
        function(*arguments, **keywords)
    return recording.events[0]


def verdict(*arguments, **keywords):
    event = event_of(*arguments, **keywords)
    return event.outcome, event.reason, event.detail


def test_cold_then_hit_with_kernel_and_call_site():
    with planned(2) as recording:
        for _ in range(2):
            line = inspect.currentframe().f_lineno + 1
            primcache.softmax(torch.zeros(4, 37))
    cold, hit = recording.events
    assert (cold.op, cold.outcome, cold.reason) == ("softmax", "miss", "cold")
    assert (hit.outcome, hit.reason) == ("hit", None)
    assert cold.site == hit.site == f"{__file__}:{line}"
    assert cold.impl == hit.impl


def test_shape_miss_names_the_callers_dimension_in_the_nearest_call():
    primcache.softmax(torch.zeros(2, 37, 8))
    primcache.softmax(torch.zeros(5, 6, 7))
    expected = ("miss", "shape", "input dim 1: 37 -> 41")
    assert verdict(primcache.softmax, torch.zeros(2, 41, 8)) == expected


def test_attribute_is_part_of_the_key():
    x = torch.full((8,), -2.0)
    with planned(2) as recording:
        first, second = primcache.leaky_relu(x, 0.1), primcache.leaky_relu(x, 0.5)
    torch.testing.assert_close(first, torch.full((8,), -0.2))
    assert second.eq(-1).all()
    event = recording.events[1]
    assert (event.reason, event.detail) == ("attribute", "negative_slope: 0.1 -> 0.5")


def test_an_attribute_in_other_words_is_not_blamed():
    primcache.softmax(torch.zeros(4, 8), -1)
    expected = ("miss", "shape", "input dim 0: 4 -> 5")
    assert verdict(primcache.softmax, torch.zeros(5, 8), 1, dtype=torch.float32) == expected


def test_an_attribute_that_the_new_input_rules_out_is_blamed():
    primcache.softmax(torch.zeros(2, 4, 8), 2)
    expected = ("miss", "attribute", "dim: 2 -> 1; input shape: (2, 4, 8) -> (5, 8)")
    assert verdict(primcache.softmax, torch.zeros(5, 8), 1) == expected


@pytest.mark.parametrize(
    ("options", "reason", "blamed"),
    [
        ({"stride": (1, 1), "padding": (1, 1)}, "shape", ""),
        ({"padding": "same"}, "shape", ""),
        ({"stride": 2, "padding": (1, 1)}, "attribute", "stride: (1,) -> (2,); "),
        ({"stride": (1, 1), "padding": 2}, "attribute", "padding: (1,) -> (2,); "),
    ],
)
def test_a_convolution_blames_only_what_changed_its_window(options, reason, blamed):
    weight = torch.zeros(4, 4, 3, 3)
    primcache.conv2d(torch.zeros(1, 4, 8, 8), weight, padding=1)
    expected = ("miss", reason, f"{blamed}input dim 3: 8 -> 9")
    assert verdict(primcache.conv2d, torch.zeros(1, 4, 8, 9), weight, **options) == expected


def test_layout_is_part_of_the_key():
    x = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
    with planned(2) as recording:
        straight, transposed = primcache.softmax(x), primcache.softmax(x.T)
    assert straight.eq(0.5).all()
    torch.testing.assert_close(transposed, torch.tensor([[0.268941, 0.731059]] * 2))
    event = recording.events[1]
    assert (event.reason, event.detail) == ("layout", "input strides: (2, 1) -> (1, 2)")


def test_dtype_is_part_of_the_key():
    event_of(primcache.exp, torch.ones(8))
    expected = ("miss", "dtype", "input dtype: float32 -> int32")
    assert verdict(primcache.exp, torch.ones(8, dtype=torch.int32)) == expected
    assert event_of(primcache.exp, torch.ones(8)).outcome == "hit"


def test_equal_problems_share_a_plan():
    event_of(primcache.softmax, torch.zeros(6, 8))
    event_of(primcache.exp, torch.zeros(48))
    event_of(primcache.mul, torch.zeros(48), 2.0)
    for arguments in [
        (primcache.softmax, torch.zeros(2, 3, 8), 2),
        (primcache.softmax, torch.zeros(1, 6, 8).transpose(0, 1)),
        (primcache.exp, torch.zeros(2, 3, 8).permute(2, 0, 1)),
        (primcache.mul, torch.zeros(6, 8), 3),
    ]:
        assert event_of(*arguments).outcome == "hit"


def test_a_change_of_route_is_named(route):
    other = "onednn" if route == "fastest" else "fastest"
    with primcache.override(route=other):
        primcache.softmax(torch.zeros(6, 8))
    expected = ("miss", "attribute", f"route in effect: {other} -> {route}")
    assert verdict(primcache.softmax, torch.zeros(6, 8)) == expected


def test_a_number_is_data():
    with planned(3):
        assert [primcache.add(torch.ones(1), n).item() for n in (1.0, 2.5, -4)] == [2, 3.5, -3]
    assert primcache.stats().entries == 1


def test_odd_strides_on_size_one_dimensions():
    for x in (torch.ones(1, 3, 8).transpose(0, 1), torch.ones(3, 1, 8)):
        with planned():
            out = primcache.add(x, torch.ones(1, 1, 1), out=torch.full_like(x, torch.nan))
        assert out.eq(2).all()


def test_known_overlaps(route):
    a, b = torch.tensor([10.0, 20, 30, 40]), torch.tensor([1.0, 2, 3, 4])
    shifted, rows = torch.ones(3, 40), torch.ones(3, 40)
    with primcache.override(route=route):
        assert primcache.sub(a, b, out=b).tolist() == [9, 18, 27, 36]
        assert primcache.add_(shifted[:, 1:], shifted[:, :-1]).eq(2).all()
        assert primcache.add_(rows, rows[0:1]).eq(2).all()


def test_overlap_is_judged_on_every_call():
    buffer = torch.zeros(32)
    pairs = [(buffer[:16], buffer[16:]), (buffer[:16], buffer[15:31]), (buffer[:16], buffer[16:])]
    outcomes = [event_of(primcache.exp, x, out=out).outcome for x, out in pairs]
    assert outcomes == ["miss", "bypass", "hit"]
    assert event_of(primcache.exp, buffer[::2], out=buffer[1::2]).outcome == "miss"


def test_in_place_calls_leave_the_lru_untouched():
    primcache.configure(capacity=2)
    oldest, newer = torch.zeros(2, 3), torch.zeros(2, 4)
    primcache.softmax(oldest)
    primcache.softmax(newer)
    for x in (oldest, torch.zeros(2, 9)):
        assert verdict(primcache.softmax_, x)[:2] == ("bypass", "inplace")
    primcache.softmax(torch.zeros(2, 5))
    assert event_of(primcache.softmax, newer).outcome == "hit"
    assert event_of(primcache.softmax, oldest).reason == "evicted"


@pytest.mark.parametrize("name", ["mish", "add"])
def test_dense_tensors_of_one_order_run_without_a_copy(name):
    x = torch.randn(2, 3, 4, 5).permute(2, 0, 3, 1)
    operands = (x, x + 1)[: 1 + (name == "add")]
    with planned(2), torch.profiler.profile() as profile:
        getattr(primcache, name)(*operands)
        getattr(primcache, f"{name}_")(*operands)
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_middle_axis_never_runs_on_a_reference_kernel(route):
    call = Call("softmax", (torch.randn(4, 21, 64, 64),), {"dim": 1})
    answer = call.answer()
    with routed(route, call, answer):
        answer.check(call.run())


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("target", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax_casts_from_any_dtype(name, target, route):
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16]
    for dtype in [torch.bool, *integers, torch.float16, torch.bfloat16, torch.complex64]:
        call = Call(name, (torch.arange(12).view(3, 4).to(dtype),), {"dim": 1, "dtype": target})
        answer = call.answer()
        with routed(route, call, answer):
            answer.check(call.run())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_onednn_is_asked_once_about_a_dtype(dtype, monkeypatch):
    if onednn_runs(dtype):
        pytest.skip(f"this processor has {dtype}")
    monkeypatch.setattr(native, "choose", lambda problem: pytest.fail(f"asked about {problem}"))
    for length in (8, 9):
        x = torch.randn(length).to(dtype)
        torch.testing.assert_close(primcache.softmax(x), x.softmax(0))
