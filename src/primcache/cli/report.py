"""``primcache report``: explain logs that already exist."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from primcache.report import Report
from primcache.report._analyse.figures import figures
from primcache.report._analyse.verdict import NEVER_CALLED, NO_LINES_HELP
from primcache.report._output import (
    format_of,
    gate,
    output_options,
    refuse_to_replace,
    write_report,
)
from primcache.report._read.log import Log
from primcache.report._render.wording import printable

_STDIN = 0


@click.command()
@output_options
@click.argument(
    "logs",
    metavar="LOG...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
def report(
    format_name: str | None, output: Path | None, fail_on: frozenset[str], logs: tuple[str, ...]
) -> None:
    """Explain the cache misses in oneDNN and primcache verbose logs.

    Each LOG is a file, plain or compressed, or - for standard input. Exits with 1 if one can't be
    read, or if --fail-on finds something.
    """
    refuse_to_replace(output, [_STDIN if path == "-" else path for path in logs])
    log = Log()
    with _progress(logs) as advance:
        for path in logs:
            try:
                log.read_path(path, advance)
            except OSError as error:
                message = printable(f"could not read {path}: {error.strerror}")
                raise click.ClickException(message) from error
    result = figures(log)
    complaints = list(result["failures"])
    is_worth_writing = bool(result["caches"] if complaints else log.readable_lines)
    if is_worth_writing:
        write_report(Report(result), format_of(format_name, output), output, sys.stdout.buffer)
    if not complaints and (empty := [it.name for it in log.sources if not it.readable_lines]):
        complaints = [
            "expected lines that start with onednn_verbose, dnnl_verbose, mkldnn_verbose or "
            f"primcache_verbose, but found none to read in {', '.join(empty)}.",
            f"{NO_LINES_HELP}If they were set, {NEVER_CALLED}",
        ]
    if complaints:
        complaints += [] if is_worth_writing else result["notes"]
        raise click.ClickException("\n".join(map(printable, complaints)))
    gate(result, fail_on)


@contextlib.contextmanager
def _progress(logs: tuple[str, ...]) -> Iterator[Callable[[int], object]]:
    """A callback for bytes read, which moves a bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    sized = all(path != "-" and os.path.isfile(path) for path in logs)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=sum(map(os.path.getsize, logs)) if sized else None)
        yield lambda count: bar.advance(task, count)
