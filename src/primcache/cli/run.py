"""``primcache run``: run any program with verbose output on, then explain it."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path

import click

from primcache.report import Report
from primcache.report._analyse.figures import figures
from primcache.report._output import (
    format_of,
    gate,
    output_options,
    refuse_to_replace,
    write_report,
)
from primcache.report._read.log import Log

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # As in a shell.
_STANDARD_STREAMS = 0, 1, 2


@click.command(context_settings={"allow_interspersed_args": False})
@output_options
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def run(
    format_name: str | None, output: Path | None, fail_on: frozenset[str], command: tuple[str, ...]
) -> None:
    """Run COMMAND, then explain its cache misses.

    The program's output and exit status pass through, without the verbose lines. The report goes
    to standard error unless --output names a file, and comes after Ctrl-C or a crash too. If the
    program succeeds, --fail-on decides the status. It is 128 + N after signal N, and 127 if the
    program isn't found. Background processes are waited for.
    """
    if os.name != "posix":
        raise click.ClickException(
            f"run expected a POSIX system, got {sys.platform}: set ONEDNN_VERBOSE=2, save the "
            "program's output and pass it to `primcache report`"
        )
    from primcache.report._child import run_verbosely

    values = [argument.rpartition("=")[2] for argument in command]
    inputs: list[str | int] = [*command, *values, *_STANDARD_STREAMS]
    refuse_to_replace(output, inputs)
    format_name = format_of(format_name, output)
    log = Log()
    numbers = itertools.count(1)
    try:
        ended = run_verbosely(
            command, lambda line: log.add_line("the verbose output", next(numbers), line)
        )
    except OSError as error:
        click.echo(f"Error: could not run {command[0]!r}: {error.strerror}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)

    result = figures(log, ended.wall_ms)
    report = Report(result)
    if output is None and format_name == "text":
        click.echo(err=True)  # The program's last line may be unfinished.
    try:
        try:
            refuse_to_replace(output, inputs)  # The program may have written there meanwhile.
            write_report(report, format_name, output, sys.stderr.buffer)
        except click.ClickException:
            # The run can't be had again, so its report must go somewhere.
            write_report(report, format_name, None, sys.stderr.buffer)
            raise
        if fail_on and not log.readable_lines:
            raise click.ClickException(
                "expected verbose lines for --fail-on to judge, but the program printed none"
            )
        gate(result, fail_on)
    except click.ClickException as error:
        click.echo(f"Error: {error.message}", err=True)
        sys.exit(ended.status or 1)
    sys.exit(ended.status)
