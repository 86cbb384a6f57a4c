"""A recording's list, its limit, and what its events say of packing and repairs."""

import pickle

import pytest
import torch
from torch import nn

import primcache
from primcache import report


def test_the_list_of_events_is_live_and_the_callers_to_change():
    with primcache.record() as recording:
        primcache.exp(torch.zeros(2))
        events = recording.events
        primcache.abs(torch.zeros(2))
        assert [event.op for event in events] == ["exp", "abs"]
        events.clear()
        primcache.log(torch.ones(2))
    assert recording.events is events
    assert [event.op for event in events] == ["log"]


def test_events_are_made_only_when_they_are_read(monkeypatch):
    with monkeypatch.context() as patch, primcache.record() as recording:
        patch.delattr("primcache.observe.calls.Event")
        patch.delattr("primcache.observe.misses.explain")
        for length in (3, 4, 4):
            primcache.softmax(torch.zeros(length))
    primcache.clear()
    assert [event.reason for event in recording.events] == ["cold", "shape", None]


@pytest.mark.parametrize("limit", [0, 3])
def test_a_full_recording_keeps_totals_and_says_so(limit):
    with primcache.record(limit=limit) as recording, primcache.record(limit=None) as whole:
        for _ in range(10):
            primcache.softmax(torch.zeros(3))
    with pytest.warns(RuntimeWarning, match=f"no events for {10 - limit} calls"):
        assert recording.events == whole.events[:limit]
    figures, expected = recording.report().to_dict(), whole.report().to_dict()
    for name in ("hits", "misses", "executions", "exec_ms"):
        assert figures["primcache"][name] == pytest.approx(expected["primcache"][name], abs=1e-4)
    assert (figures["omitted_calls"], figures["findings"]) == (10 - limit, [])
    assert "The recording was full" in str(recording.report())
    assert "The recording was full" in recording.report().to_html()


def test_a_bad_limit_is_refused():
    with pytest.raises(ValueError, match=r"limit must be .* got -1"), primcache.record(limit=-1):
        pass


def test_stored_events_and_recordings_load():
    with primcache.record() as recording:
        primcache.softmax(torch.zeros(3))
    assert pickle.loads(pickle.dumps(recording)).events == recording.events
    event = object.__new__(primcache.Event)
    event.__setstate__(recording.events[0].__getstate__()[:13])
    older = object.__new__(primcache.Recording)
    older.__setstate__({"events": [event]})
    assert str(older.report()) == str(recording.report())


@pytest.mark.parametrize(
    ("policy", "operator", "detail"),
    [
        ("calls", primcache.softmax_, "the call writes in place"),
        ("ops", primcache.softmax, "bypass_inplace is 'ops'"),
    ],
)
def test_an_inplace_bypass_names_its_one_cause(policy, operator, detail):
    with primcache.override(bypass_inplace=policy), primcache.record() as recording:
        operator(torch.zeros(3))
    assert recording.events[0].detail == detail


def test_each_layer_of_a_compiled_run_has_its_own_packing_and_repair():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
    compiled = torch.compile(model, backend="primcache")
    with torch.no_grad(), primcache.override(route="onednn"), primcache.record() as recording:
        compiled(torch.zeros(3, 8))
        compiled(torch.full((3, 8), torch.nan))
    facts = [(each.pack_reason, each.pack_ms > 0, each.repair_ms > 0) for each in recording.events]
    assert facts == [("first", True, False)] * 2 + [("", False, True)] * 2


@pytest.mark.parametrize("level", [1, 2])
def test_a_log_has_packing_and_repairs_as_a_recording_does(tmp_path, level):
    primcache.configure(route="onednn", verbose=level, verbose_file=tmp_path / "log")
    with primcache.record() as recording:
        for _ in range(5):
            primcache.linear(torch.zeros(3, 8), primcache.pack(torch.ones(8, 8)))
            primcache.relu(torch.tensor([torch.nan, 1.0]))
    logged, recorded = report.read(tmp_path / "log").to_dict(), recording.report().to_dict()
    assert logged["unreadable_lines"] == 0
    for figures in (logged, recorded):
        found = {each["kind"]: each["calls"] for each in figures["findings"]}
        assert found == {"repacking": 4, "repairs": 5}
