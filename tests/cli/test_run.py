import json
import os
import signal
import subprocess
import sys

import pytest
from support.verbose_commands import PRIMCACHE, on_a_terminal, primcache
from support.verbose_logs import as_bytes, call, conv, onednn_log, primcache_log

from primcache.observe.events import PIPE_VARIABLE
from primcache.observe.verbose import VerboseLog

ONEDNN = as_bytes(onednn_log([conv()] * 3))
PLANS = as_bytes(primcache_log([call("miss", "cold")]))


def program(code):
    """A command that prints oneDNN's lines and goes on to `code`."""
    return [sys.executable, "-c", f"import os, sys, time\nos.write(1, {ONEDNN!r})\n{code}"]


def test_output_input_and_status_pass_through_without_verbose_lines(tmp_path):
    code = f"""
os.write(1, b"half \\xff\\r\\n a li" + {ONEDNN!r} + b"ne " + sys.stdin.buffer.read())
os.write(2, b"warn" + {PLANS!r} + b"ing")
sys.exit(7)
"""
    output = tmp_path / "report.json"
    done = primcache("run", "--format=json", "-o", output, "--", *program(code), input=b"onednn")
    assert (done.stdout, done.stderr) == (b"half \xff\r\n a line onednn", b"warning")
    assert done.returncode == 7
    figures = json.loads(output.read_text())
    assert (figures["onednn"]["executions"], figures["primcache"]["misses"]) == (6, 1)
    assert "of wall time" in figures["verdict"][-1]


def test_the_variables_are_set_and_the_report_goes_to_standard_error():
    script = 'echo "$ONEDNN_VERBOSE$DNNL_VERBOSE$PRIMCACHE_VERBOSE$PRIMCACHE_VERBOSE_FILE"'
    done = primcache("run", "sh", "-c", script, env={"PRIMCACHE_VERBOSE_FILE": "elsewhere"})
    assert (done.returncode, done.stdout) == (0, b"222\n")
    assert b"may never have been called" in b" ".join(done.stderr.split())


def test_a_crash_still_gets_a_report():
    done = primcache("run", "--", *program("os.kill(os.getpid(), 9)"))
    assert done.returncode == 128 + signal.SIGKILL
    assert b"3 executions" in done.stderr


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGTERM)],
)
def test_an_interrupted_run_still_gets_a_report(send, number):
    # The prompt ends as a marker starts, so it arrives only if held bytes are released.
    command = [*PRIMCACHE, "run", "--", *program("os.write(1, b'go'); time.sleep(60)")]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as running:
        assert running.stdout.read(2) == b"go"
        send(running.pid, number)
        _, errors = running.communicate()
    assert running.returncode == 128 + number
    assert b"3 executions" in errors


def test_a_closed_reader_ends_the_program():
    command = [*PRIMCACHE, "run", "--", "yes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as running:
        running.stdout.close()
    assert running.returncode == 128 + signal.SIGPIPE


def test_on_a_terminal_the_program_has_one_too():
    shown = on_a_terminal("run", "--", *program("print(os.isatty(1), os.isatty(2))"))
    assert shown.startswith(b"True True\r\n\r\noneDNN 3.12.0: ")


def test_a_missing_command_exits_as_in_a_shell(tmp_path):
    done = primcache("run", "--", tmp_path / "absent")
    assert done.returncode == 127
    assert b"absent': No such file" in done.stderr


def test_a_bad_output_is_refused_before_the_program_runs(tmp_path):
    done = primcache("run", "--output", tmp_path / "absent" / "report", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, b"")


def test_a_report_that_cannot_be_saved_is_printed(tmp_path):
    folder = tmp_path / "doomed"
    folder.mkdir()
    done = primcache("run", "-o", folder / "report", "--", *program(f"os.rmdir({str(folder)!r})"))
    assert done.returncode == 1
    assert b"could not write" in done.stderr
    assert b"3 executions" in done.stderr


def test_a_line_that_only_mentions_a_marker_passes_whole():
    line = '{"q":"dnnl_verbose,info,hello","id":7}'
    assert primcache("run", "--", "echo", line).stdout.decode() == f"{line}\n"


def test_neither_a_log_nor_a_file_of_the_program_is_replaced(tmp_path):
    log, script = tmp_path / "old.txt", tmp_path / "serve.sh"
    log.write_bytes(ONEDNN)
    script.write_text("echo ran")
    for output in (log, script):
        done = primcache("run", "-o", output, "--", "sh", script)
        assert (done.returncode, done.stdout) == (2, b"")
    assert (log.read_bytes(), script.read_text()) == (ONEDNN, "echo ran")


def test_a_log_that_the_program_writes_is_not_replaced(tmp_path):
    log = tmp_path / "new.txt"
    done = primcache("run", "-o", log, "--", *program(f"open({str(log)!r}, 'wb').write({PLANS!r})"))
    assert (done.returncode, log.read_bytes()) == (1, PLANS)
    assert b"3 executions" in done.stderr


@pytest.mark.parametrize(
    ("kinds", "own", "status"), [("thrashing", 0, 0), ("thrashing,fallback", 0, 1), ("any", 7, 7)]
)
def test_fail_on_comes_after_the_programs_own_failure(kinds, own, status):
    lines = as_bytes(primcache_log([call("fallback", "dtype")]))
    done = primcache(
        "run", "--fail-on", kinds, *program(f"os.write(2, {lines!r}); sys.exit({own})")
    )
    assert done.returncode == status
    assert b"1. fallback" in done.stderr


def test_fail_on_does_not_pass_a_program_that_it_saw_nothing_of():
    done = primcache("run", "--fail-on", "any", "--", "true")
    assert done.returncode == 1
    assert b"printed none" in done.stderr


@pytest.mark.heavy
def test_fail_on_sees_the_calls_of_tests_whose_output_pytest_captures(tmp_path):
    (tmp_path / "test_serve.py").write_text(
        "import primcache, torch\n"
        "def test_serve():\n"
        "    for _ in range(2000):\n"
        "        primcache.softmax(torch.zeros(2).double())\n"
    )
    suite = f"exec {sys.executable} -m pytest > pytest.txt 2>&1"
    done = primcache("run", "--fail-on", "fallback", "--", "sh", "-c", suite, cwd=tmp_path)
    assert "1 passed" in (tmp_path / "pytest.txt").read_text()
    assert done.returncode == 1
    assert b"2,000 fallbacks" in done.stderr


def test_lines_go_to_standard_error_once_run_has_ended(tmp_path, monkeypatch, capsys):
    os.mkfifo(tmp_path / "lines")
    monkeypatch.setenv(PIPE_VARIABLE, str(tmp_path / "lines"))
    VerboseLog(2, None, []).write(call("hit"), [])
    assert "create:cache_hit" in capsys.readouterr().err
