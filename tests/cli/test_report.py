import gzip
import json
import resource

import pytest
from support.verbose_commands import on_a_terminal, primcache
from support.verbose_logs import as_bytes, conv, onednn_log

from primcache import report

LOG = as_bytes(onednn_log(map(conv, range(10, 30))))


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "verbose.log"
    path.write_bytes(LOG)
    return path


def test_each_format_is_the_librarys(log):
    expected = report.read(log)
    assert primcache("report", log).stdout.decode() == f"{expected}\n"
    assert json.loads(primcache("report", "--format", "json", log).stdout) == expected.to_dict()
    page = log.with_name("report.html")
    done = primcache("report", "--format", "html", "--output", page, log)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert page.read_text() == f"{expected.to_html()}\n"


def test_gzip_on_standard_input_joins_a_file(log):
    done = primcache("report", "--format", "json", log, "-", input=gzip.compress(LOG))
    totals = json.loads(done.stdout)["onednn"]
    assert (totals["misses"], totals["processes"]) == (40, 2)


def test_torch_is_not_imported(log):
    done = primcache("report", "--format", "html", log, env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = {line.split("|")[-1].strip() for line in done.stderr.decode().splitlines()}
    assert "jinja2" in modules
    assert not modules & {"torch", "primcache.runtime"}


def test_a_terminal_gets_a_progress_bar(log):
    assert b"Reading" in on_a_terminal("report", log)


def test_a_file_without_lines_fails_with_help_and_leaves_the_output_alone(tmp_path):
    plain, output = tmp_path / "plain.txt", tmp_path / "report.txt"
    plain.write_text("loss 0.25\n")
    output.write_text("earlier")
    done = primcache("report", "--output", output, plain)
    assert (done.returncode, output.read_text()) == (1, "earlier")
    for words in (b"plain.txt", b"ONEDNN_VERBOSE=2", b"may never have been called"):
        assert words in done.stderr


def test_one_empty_file_among_others_fails_after_the_report(log):
    done = primcache("report", log, "-", input=b"")
    assert done.returncode == 1
    assert b"dynamic-shape" in done.stdout
    assert b"standard input" in done.stderr


def test_bad_paths_are_refused_by_name(log):
    for arguments, words in [
        ([log.with_name("absent.log")], b"absent.log"),
        (["--output", log.parent / "absent" / "report", log], b"absent is not a folder"),
        (["--output", log, log], b"to differ from every LOG"),
    ]:
        done = primcache("report", *arguments)
        assert done.returncode == 2
        assert words in done.stderr
    assert log.read_bytes() == LOG


def test_a_failed_write_keeps_the_earlier_report(log):
    output = log.with_name("report.txt")
    output.write_text("earlier")
    done = primcache(
        *("report", "--output", output, log),
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert (done.returncode, output.read_text()) == (1, "earlier")
    assert b"could not write" in done.stderr
    assert sorted(log.parent.iterdir()) == [output, log]
