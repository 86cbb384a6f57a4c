import codecs
import gzip
import json
import re
import tracemalloc

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.verbose_logs import (
    EXEC_MS,
    as_bytes,
    call,
    conv,
    onednn_log,
    only,
    primcache_log,
    read_log,
    reorder,
)

from primcache import report

CALLS = [body for width in range(8, 20) for body in (reorder("16"), conv(width))]
LINES = [
    *onednn_log(CALLS, stamp="1700000000000.250000,"),
    *onednn_log(CALLS[:4], dialect="3.2"),
    *primcache_log([call("miss", "cold"), call("hit"), call("fallback", "dtype")]),
]
CLEAN = as_bytes(LINES)
HALVES = [as_bytes(part).decode().replace("\n", "\r\n") for part in (LINES[:9], LINES[9:])]


def each_line(change):
    return as_bytes(map(change, LINES))


UNTIDY = {
    "logger prefix": each_line(lambda line: f"2025-01-02 03:04:05,678 INFO [rank0]: {line}"),
    "indented": each_line(lambda line: f"\t  {line}  "),
    "coloured": each_line(lambda line: f"\x1b[1;32m{line}\x1b[0m"),
    "grep colours": CLEAN.replace(b"verbose", b"\x1b[01;31m\x1b[Kverbose\x1b[m\x1b[K"),
    "progress bar": each_line(lambda line: f"\r 10%|█  | 1/10\r 20%|██ | 2/10{line}"),
    "endless progress bar": b"\r 10%|#  | 1/10" * 20_000 + CLEAN,
    "stray bytes": b"".join(b"\xff\x00\xc3" + line for line in CLEAN.splitlines(keepends=True)),
    "json records": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stdout"})),
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "lost newlines": CLEAN.replace(b"\n", b""),
    "no last newline": CLEAN.rstrip(),
    "bom": codecs.BOM_UTF8 + CLEAN,
    "utf-16": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.decode().encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.decode().encode("utf-16-le"),
    "utf-32": CLEAN.decode().encode("utf-32"),
    "utf-32 big-endian": codecs.BOM_UTF32_BE + CLEAN.decode().encode("utf-32-be"),
    "utf-16 appended to utf-8": HALVES[0].encode() + HALVES[1].encode("utf-16-le"),
    "utf-16 and its mark appended to utf-8": HALVES[0].encode() + HALVES[1].encode("utf-16"),
    "utf-8 appended to unmarked utf-16": HALVES[0].encode("utf-16-le") + HALVES[1].encode(),
    "two utf-16 files joined": HALVES[0].encode("utf-16") + HALVES[1].encode("utf-16"),
    "utf-16 in gzip": gzip.compress(CLEAN.decode().encode("utf-16")),
    "utf-16 cut in a character": CLEAN.decode().encode("utf-16") + b"x",
    "windows-1252 prefix": b"".join(b"d\xe9but " + line for line in CLEAN.splitlines(True)),
    "truncated while open": b"\0" * 200_000 + CLEAN,
    "decimal commas": each_line(lambda x: x if ",info," in x else re.sub(r"(\d)\.", r"\1,", x)),
    "gzip": gzip.compress(CLEAN),
    "gzip in two members": gzip.compress(CLEAN[:999]) + gzip.compress(CLEAN[999:]),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_logs_give_the_clean_figures(tmp_path, name):
    clean = read_log(tmp_path, CLEAN).to_dict()
    assert clean["onednn"]["executions"] == len(CALLS) + 4
    assert read_log(tmp_path, UNTIDY[name]).to_dict() == clean


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_call_site_keeps_its_letters(tmp_path, encoding):
    site = "/home/josé/上/𠮷/model.py:3"
    text = "\ufeff" + as_bytes(primcache_log([call("fallback", "dtype", site=site)])).decode()
    assert only(read_log(tmp_path, text.encode(encoding)).to_dict(), "fallback")["sites"] == [site]


@pytest.mark.parametrize(
    ("stray", "appended"), [(b"", "utf-8"), (b" ", "utf-8"), (b"run 2\r\n", "utf-16")]
)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_8_appended_to_utf_16_is_named_with_a_cure(tmp_path, encoding, stray, appended):
    last = f"{LINES[9]}\r\n".encode(encoding if appended == "utf-16" else appended)
    log = ("\ufeff" + HALVES[0]).encode(encoding) + stray + last
    (note,) = read_log(tmp_path, log).to_dict()["notes"]
    assert "changes from UTF-16 to another encoding at line 10" in note
    assert r"tr -d '\000\376\377'" in note
    cured = read_log(tmp_path, log.translate(None, b"\000\376\377")).to_dict()
    assert cured == read_log(tmp_path, LINES[:10]).to_dict()


@pytest.mark.parametrize("time", ["", "?", "nan", "inf", "-1", "1e999", "#INF"])
def test_an_unreadable_time_loses_only_the_time(tmp_path, time):
    log = [*onednn_log([conv()]), f"onednn_verbose,v1,primitive,exec,{conv()},{time}"]
    figures = read_log(tmp_path, log).to_dict()
    assert (figures["onednn"]["executions"], figures["onednn"]["exec_ms"]) == (2, EXEC_MS)
    assert (figures["unreadable_times"], figures["unreadable_lines"]) == (1, 0)


def test_unreadable_lines_are_counted_and_the_first_is_shown(tmp_path):
    log = ["", "1%\r2%", "dnnl_verbose,exec,cpu,conv", *LINES, "primcache_verbose,v1,exec,soft"]
    result = read_log(tmp_path, as_bytes(log).rstrip())
    assert result.to_dict()["unreadable_lines"] == 2
    assert result.to_dict()["onednn"] == read_log(tmp_path, CLEAN).to_dict()["onednn"]
    assert re.search(r"line 3 of\s+\S+0.log:\s+dnnl_verbose,exec,cpu,conv", str(result))


def test_a_cut_gzip_file_is_read_up_to_the_cut(tmp_path):
    figures = read_log(tmp_path, gzip.compress(CLEAN)[:-6]).to_dict()
    assert figures["onednn"]["executions"] == len(CALLS) + 4
    assert "damaged gzip" in figures["notes"][0]


def peak_bytes(path):
    tracemalloc.start()
    try:
        figures = report.read(path).to_dict()
        return tracemalloc.get_traced_memory()[1], figures
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_huge_line_is_skipped_without_being_held(tmp_path, encoding):
    path = tmp_path / "huge.log"
    path.write_text(f"onednn_verbose,exec,{'x' * 20_000_000}\n{CLEAN.decode()}", encoding)
    peak, figures = peak_bytes(path)
    assert peak < 2_000_000
    assert (figures["long_lines"], figures["unreadable_lines"]) == (1, 1)
    assert figures["onednn"]["executions"] == len(CALLS) + 4


def test_memory_follows_keys_not_lines(tmp_path):
    peaks = []
    for rounds in (50, 500):
        path = tmp_path / f"{rounds}.log"
        events = [call("miss", "evicted", length=length) for length in range(8)] * rounds
        path.write_bytes(as_bytes(onednn_log(CALLS * rounds, capacity=4) + primcache_log(events)))
        peaks.append(peak_bytes(path)[0])
    assert peaks[1] < 1.2 * peaks[0]


FRAGMENTS = [b"", b",", b":", b"x", b"*", b"0", b"9" * 5000, b"\n", b"\r", "²".encode(), b"%ff"]


@st.composite
def damaged_logs(draw):
    pieces = re.split(rb"([,:x\n])", CLEAN)
    for _ in range(draw(st.integers(1, 40))):
        place = draw(st.integers(0, len(pieces) - 1))
        pieces[place] = draw(st.sampled_from(FRAGMENTS) | st.binary(max_size=8))
    return b"".join(pieces)


@seed(20250101)
@settings(max_examples=200, deadline=None, database=None)
@given(
    start=st.sampled_from([b"", b"", b"", b"\x1f\x8b", b"\xff\xfe", b"\xff\xfe\0\0"]),
    content=st.binary() | damaged_logs(),
)
def test_no_bytes_crash_the_reader(tmp_path_factory, start, content):
    result = read_log(tmp_path_factory.getbasetemp(), start + content)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["version"] == 1
    assert str(result).replace("\n", "").isprintable()
    assert result.to_html().endswith("</html>")
