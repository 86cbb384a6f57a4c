"""A log as a cluster saves it gives the clean log's report, or names the cause."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import textwrap
import zipfile

import pytest
from click.testing import CliRunner
from support.verbose_logs import (
    as_bytes,
    call,
    conv,
    kinds,
    network,
    onednn_log,
    only,
    primcache_log,
    read_log,
)

from primcache.cli import main
from primcache.report._read.lines import zstd

EVENTS = [call("miss", "shape", length=length) for length in (1, 2, 3)]
EVENTS += [call("hit", length=length) for length in (1, 2, 3)] * 5
ONEDNN, PLANS = onednn_log([*network(32)] * 3), primcache_log(EVENTS)
LINES = ONEDNN + PLANS
CLEAN = as_bytes(LINES)


def zipped(*logs, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("logs/", b"")
        archive.writestr("logs/setup.txt", b"no verbose lines")
        for number, log in enumerate(logs):
            archive.writestr(f"logs/{number}.txt", log)
    return file.getvalue()


def tarred(log):
    file, member = io.BytesIO(), tarfile.TarInfo("worker.log")
    member.size = len(log)
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(log))
    return file.getvalue()


def failure(tmp_path, log):
    """What the command says of a log that it must not pass."""
    figures = read_log(tmp_path, log).to_dict()
    done = CliRunner().invoke(main, ["report", str(tmp_path / "0.log")])
    assert done.exit_code == 1
    assert figures["failures"] == figures["verdict"][:1]
    assert figures["failures"][0] in done.stderr
    for misleading in ("No primitive was built", "ONEDNN_VERBOSE=2", "thrashing"):
        assert misleading not in done.output
    return done.stderr


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress, zstd.compress, zipped, tarred])
def test_a_compressed_log_gives_the_plain_ones_report(tmp_path, pack):
    assert read_log(tmp_path, pack(CLEAN)).to_dict() == read_log(tmp_path, CLEAN).to_dict()


def test_each_file_of_a_zip_archive_has_processes_of_its_own(tmp_path):
    archive = zipped(CLEAN, gzip.compress(CLEAN))
    assert read_log(tmp_path, archive).to_dict() == read_log(tmp_path, CLEAN, CLEAN).to_dict()


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (bz2.compress(CLEAN)[:99], "damaged bzip2"),
        (lzma.compress(CLEAN)[:20], "damaged xz"),
        (zstd.compress(CLEAN)[:99], "damaged zstd"),
        (zipped(CLEAN)[:-30], "zip archive that can't be unpacked"),
        (gzip.compress(zipped(CLEAN)), "zip archive, which is read only as a file"),
        (b"\x04\x22\x4d\x18" + random.Random(0).randbytes(999), "binary data"),
        (json.dumps(LINES * 9).encode(), "one record on each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_unpacked_fails_with_the_cause(tmp_path, log, cause):
    assert cause in failure(tmp_path, log)


@pytest.mark.parametrize(
    "lines",
    [
        LINES,
        ONEDNN[1:],
        PLANS[1:],
        onednn_log([conv()] * 3000),  # only its end can tell
        [line for line in ONEDNN if ",exec," not in line],
    ],
)
def test_the_newest_line_first_is_named_and_gives_no_false_finding(tmp_path, lines):
    assert "tac LOG" in failure(tmp_path, lines[::-1])
    assert read_log(tmp_path, lines).to_dict()["failures"] == []


@pytest.mark.parametrize("lines", [onednn_log(map(conv, [8, 9, 8] * 3), capacity=1), PLANS[:12]])
def test_no_part_of_a_log_in_order_is_taken_for_reversed(tmp_path, lines):
    for start in range(4):
        for end in range(start + 1, len(lines) + 1):
            assert read_log(tmp_path, lines[start:end]).to_dict()["failures"] == [], (start, end)


@pytest.mark.parametrize("width", [60, 120, 220])
@pytest.mark.parametrize(
    "wrap",
    [
        textwrap.wrap,
        lambda line, width: [line[at : at + width] for at in range(0, len(line), width)],
        lambda line, width: [line[:width]],
    ],
)
def test_wrapped_lines_fail_with_the_cause(tmp_path, wrap, width):
    assert "wrapped" in failure(tmp_path, [part for line in ONEDNN for part in wrap(line, width)])


def test_a_line_cut_by_a_crash_is_only_a_note(tmp_path):
    figures = read_log(tmp_path, [*LINES, ONEDNN[1][:80]]).to_dict()
    assert (figures["failures"], figures["unreadable_lines"]) == ([], 1)


COLLECTORS = {
    "kubectl": lambda who, at, line: f"[pod/{who}/c] {line}",
    "timestamps": lambda who, at, line: f"[pod/{who}/c] 2026-01-02T03:04:05.{at:09}Z {line}",
    "progress bar": lambda who, at, line: f"[pod/{who}/c] \r 1%|\r {at}%|#{line}",
    "compose": lambda who, at, line: f"\x1b[36mweb-{who}  | \x1b[0m{line}",
    "stern": lambda who, at, line: f"web-7d4b-{who} server {line}",
    "journal": lambda who, at, line: f"Jan 02 03:04:{at % 60:02} node{who} python[7]: {line}",
    "torchrun": lambda who, at, line: f"[default{who}]:{line}",
    "mpirun": lambda who, at, line: f"[1,{who}]<stdout>:{line}",
    "ray": lambda who, at, line: f"(Model pid=7, ip=10.0.0.{who}) {line}",
    "fluent": lambda who, at, line: json.dumps(
        {"time": at, "log": f"{line}\n", "kubernetes": {"pod_name": f"web-{who}"}}
    ),
}


@pytest.mark.parametrize("collector", COLLECTORS)
def test_containers_that_share_a_process_id_are_told_apart(tmp_path, collector):
    tag = COLLECTORS[collector]
    # Without headers, as `--tail` gives them, only the tags can tell.
    for lines in (LINES, ONEDNN[1:] + PLANS[1:]):
        mixed = [tag(who, at, line) for at, line in enumerate(lines) for who in (1, 2)]
        figures = read_log(tmp_path, mixed).to_dict()
        assert figures == read_log(tmp_path, lines, lines).to_dict()
        assert (figures["primcache"]["processes"], figures["onednn"]["repeated_misses"]) == (2, 0)


@pytest.mark.parametrize(
    "prefix", ["[{}] ", "[epoch {}] ", "{}: ", "step {} | ", "2026-01-02 03:04:05,{} INFO | "]
)
def test_a_changing_prefix_hides_no_thrashing(tmp_path, prefix):
    lines = onednn_log([*map(conv, range(4))] * 5, capacity=2)
    figures = read_log(tmp_path, [prefix.format(at) + it for at, it in enumerate(lines)]).to_dict()
    assert (kinds(figures), figures["onednn"]["processes"]) == (["thrashing"], 1)


def test_containers_without_a_tag_are_named_as_a_cause(tmp_path):
    (note,) = read_log(tmp_path, [line for line in PLANS for _ in range(2)]).to_dict()["notes"]
    assert "Several processes have the id 7" in note
    assert read_log(tmp_path, PLANS * 2).to_dict()["notes"] == []


@pytest.mark.parametrize(
    "wrap",
    [
        lambda lines: [json.dumps({"log": f"{line}\n"}) for line in lines],
        lambda lines: [json.dumps({"message": "\n".join(["start", *lines, "done"]), "n": 1})],
        lambda lines: [f"[pod/a/c] {json.dumps({'log': line})}" for line in lines],
        lambda lines: [f"level=info msg={json.dumps(line)} n=1" for line in lines],
    ],
)
def test_a_call_site_in_json_is_its_own_text(tmp_path, wrap):
    site = '<stdin> 模 "a"\\b.py:3'
    lines = primcache_log([call("fallback", "dtype", site=site)] * 2)
    figures = read_log(tmp_path, [it.replace("<", "\\u003c") for it in wrap(lines)]).to_dict()
    assert only(figures, "fallback")["sites"] == [site]
    assert figures == read_log(tmp_path, lines).to_dict()
