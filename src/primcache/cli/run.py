"""``primcache run``: run any program with verbose output on, then explain it."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path

import click

from primcache.report import Report
from primcache.report._analyse.figures import figures
from primcache.report._output import output_options, write_report
from primcache.report._read.log import Log

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # As in a shell.


@click.command(context_settings={"allow_interspersed_args": False})
@output_options
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(format_name: str, output: Path | None, command: tuple[str, ...]) -> None:
    """Run COMMAND, then explain its cache misses.

    The program's output and exit status pass through, without the verbose lines. The report goes
    to standard error unless --output names a file, and comes after Ctrl-C or a crash too.
    """
    if os.name != "posix":
        raise click.ClickException(
            f"run expected a POSIX system, got {sys.platform}: set ONEDNN_VERBOSE=2, save the "
            "program's output and pass it to `primcache report`"
        )
    from primcache.report._child import run_verbosely

    log = Log()
    numbers = itertools.count(1)
    try:
        ended = run_verbosely(
            command, lambda line: log.add_line("the verbose output", next(numbers), line)
        )
    except OSError as error:
        click.echo(f"Error: could not run {command[0]!r}: {error.strerror}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)

    report = Report(figures(log, ended.wall_ms))
    if output is None and format_name == "text":
        click.echo(err=True)  # The program's last line may be unfinished.
    try:
        write_report(report, format_name, output, sys.stderr.buffer)
    except click.ClickException as error:
        # The run can't be had again, so its report must go somewhere.
        error.show()
        write_report(report, format_name, None, sys.stderr.buffer)
        sys.exit(ended.status or error.exit_code)
    sys.exit(ended.status)
