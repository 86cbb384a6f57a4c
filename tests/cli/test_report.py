import gzip
import json
import re
import resource
from pathlib import Path

import pytest
from click.testing import CliRunner
from support.verbose_commands import on_a_terminal, primcache
from support.verbose_logs import as_bytes, conv, onednn_log

from primcache import report
from primcache.cli import main
from primcache.report._analyse.finding import KINDS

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


def invoke(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("w1.log", LOG),
        ("w1.log", b"a worker that printed no verbose lines"),
        ("w1.log.1.gz", gzip.compress(b"nor did this one")),
        ("stdout.txt", b"loading\n" * 20_000 + b"[pod/a/c] " + LOG[:60]),
        ("stdout", gzip.compress(LOG)),
        ("stdout", LOG.decode().encode("utf-16")),
        ("both.txt", b"No primitive was built or executed.\n" + LOG),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_log_is_never_replaced(log, name, content):
    other = log.with_name(name)
    other.write_bytes(content)
    done = invoke("-o", other, log)
    assert (done.exit_code, other.read_bytes()) == (2, content)
    assert f"{name} is a log" in done.stderr


def test_an_input_is_not_replaced_under_another_name(log):
    plain, link = log.with_name("plain"), log.with_name("link")
    plain.write_text("loss 0.25")
    link.hardlink_to(plain)
    assert invoke("-o", link, log, plain).exit_code == 2
    with plain.open() as redirected:
        assert primcache("report", "-o", link, log, "-", stdin=redirected).returncode == 2
    assert link.read_text() == "loss 0.25"


@pytest.mark.parametrize("format_name", ["text", "json", "html"])
def test_an_earlier_report_is_replaced_even_if_it_quotes_a_log(log, format_name):
    log.write_bytes(LOG + b"dnnl_verbose,exec,cpu,cut")
    arguments = "--format", format_name, "-o", log.with_name("report.log"), log
    assert [invoke(*arguments).exit_code for _ in range(2)] == [0, 0]
    assert "dnnl_verbose,exec" in log.with_name("report.log").read_text()


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ("-o r.html", "<!doctype"),
        ("-o r.JSON", "{"),
        ("-o r.txt", "oneDNN"),
        ("--format text -o r.json", "oneDNN"),
    ],
)
def test_the_outputs_name_gives_the_format(log, monkeypatch, options, start):
    monkeypatch.chdir(log.parent)
    invoke(*options.split(), log)
    assert Path(options.split()[-1]).read_text().startswith(start)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--fail-on thrashing,fallback", 0),
        ("--fail-on thrashing,dynamic-shape", 1),
        ("--fail-on dynamic-shape --fail-on fallback", 1),
        ("--fail-on any", 1),
        ("--fail-on trashing", 2),
        ("--fail-on=", 2),
    ],
)
def test_fail_on_gates_by_kind_after_the_report(log, options, status):
    done = invoke(*options.split(), log)
    assert done.exit_code == status
    assert ("1. dynamic-shape" in done.stdout) == (status < 2)
    assert ("got dynamic-shape" in done.stderr) == (status == 1)


def test_fail_on_any_passes_a_log_without_findings(log):
    log.write_bytes(as_bytes(onednn_log([conv()] * 9)))
    assert invoke("--fail-on", "any", log).exit_code == 0


def test_fail_on_takes_each_kind_of_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text()
    table = manual.partition("| kind | meaning |")[2].partition("\n\n")[0]
    cells = " ".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert tuple(re.findall("`(.+?)`", cells)) == KINDS


def test_a_files_name_stays_text(log):
    odd = log.with_name("a\x1b[2J\nb.log")
    odd.write_text("nothing")
    for done in (primcache("report", log, odd), primcache("report", "-o", odd, log)):
        assert rb"a\x1b[2J\nb.log" in done.stderr
        assert b"\x1b" not in done.stdout + done.stderr
