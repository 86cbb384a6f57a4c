"""Recordings, verbose lines and profiler spans."""

import os
import threading
from urllib.parse import unquote

import pytest
import torch

import primcache


def workload():
    """With capacity 1: a miss, a hit, a miss that evicts, a bypass and a fallback."""
    for length in (3, 3, 4):
        primcache.softmax(torch.zeros(2, length))
    primcache.softmax_(torch.zeros(2, 3))
    primcache.softmax(torch.zeros(2, dtype=torch.float64))


def parsed(text):
    info, template, *lines = (line.split(",") for line in text.splitlines())
    assert info[:4] == ["primcache_verbose", "v1", "info", f"primcache v{primcache.__version__}"]
    assert info[4].startswith("oneDNN v3.")
    assert template[3] == "template:event"
    assert all(line[:2] == ["primcache_verbose", "v1"] and float(line[-1]) >= 0 for line in lines)
    names = ["event", *template[4:]]
    return [dict(zip(names, map(unquote, line[2:]), strict=True)) for line in lines]


def test_recordings_nest_and_hear_every_thread():
    with primcache.record() as outer:
        primcache.exp(torch.zeros(2))
        with primcache.record() as inner:
            thread = threading.Thread(target=primcache.abs, args=(torch.zeros(2),))
            thread.start()
            thread.join()
    primcache.log(torch.ones(2))
    assert [event.op for event in outer.events] == ["exp", "abs"]
    assert inner.events == outer.events[1:]


def test_report_of_a_recording():
    primcache.configure(capacity=1)
    with primcache.record() as recording:
        workload()
    report = recording.report()
    counts = report.to_dict()["primcache"]
    assert (counts["hits"], counts["misses"], counts["evictions"]) == (1, 2, 1)
    assert (counts["bypasses"], counts["fallbacks"]) == (1, 1)
    assert report.to_dict()["onednn"] is None
    assert "softmax" in str(report)


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (1, "create:cache_miss create:cache_miss evict create:bypass fallback"),
        (
            2,
            "create:cache_miss exec create:cache_hit exec create:cache_miss exec evict "
            "create:bypass exec fallback",
        ),
    ],
)
def test_verbose_levels(level, expected, capsys):
    primcache.configure(capacity=1, verbose=level)
    workload()
    primcache.configure(verbose=0)
    workload()
    captured = capsys.readouterr()
    assert captured.out == ""
    assert [line["event"] for line in parsed(captured.err)] == expected.split()


def test_verbose_file_has_the_process_id_and_lines_explain_themselves(tmp_path):
    primcache.configure(verbose=1, verbose_file=tmp_path / "log.%p.csv")
    for shape in ((2, 3), (2, 3, 4)):
        primcache.softmax(torch.zeros(shape))
    cold, changed = parsed((tmp_path / f"log.{os.getpid()}.csv").read_text())
    assert (cold["op"], cold["reason"]) == ("softmax", "cold")
    assert changed["detail"] == "input shape: (2, 3) -> (2, 3, 4)"
    assert changed["site"].startswith(f"{__file__}:")
    assert changed["implementation"] == "primcache:softmax"


def test_shrinking_logs_each_eviction_at_once(tmp_path):
    workload()
    primcache.configure(verbose=1, verbose_file=tmp_path / "log", capacity=0)
    lines = parsed((tmp_path / "log").read_text())
    assert [(line["event"], line["operands"]) for line in lines] == [
        ("evict", "input:float32:2x3:ab"),
        ("evict", "input:float32:2x4:ab"),
    ]


def test_unwritable_verbose_file_is_refused_and_the_old_log_goes_on(tmp_path):
    primcache.configure(verbose=1, verbose_file=tmp_path / "log")
    with pytest.raises(ValueError, match=r"verbose_file must be .*missing"):
        primcache.configure(verbose_file=tmp_path / "missing" / "log")
    primcache.softmax(torch.zeros(2))
    assert len(parsed((tmp_path / "log").read_text())) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_full_disk_loses_lines_but_not_the_result():
    primcache.configure(verbose=1, verbose_file="/dev/full")
    with pytest.warns(RuntimeWarning, match="lost verbose lines"):
        assert primcache.softmax_(torch.zeros(2)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(4),
        lambda: torch.ones(4, requires_grad=True),
        lambda: torch.ones(4).double(),
        lambda: torch.ones(4).double().requires_grad_(),
        lambda: torch.ones(4, device="meta"),
    ],
    ids=["onednn", "differentiable", "fallback", "differentiable fallback", "other device"],
)
def test_each_call_is_one_profiler_span(make):
    x = make()
    with torch.profiler.profile() as profile:
        primcache.softmax(x)
    assert [event.name for event in profile.events()].count("primcache::softmax") == 1
