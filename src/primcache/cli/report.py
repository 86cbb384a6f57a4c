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
from primcache.report._output import output_options, write_report
from primcache.report._read.log import Log
from primcache.report._render.wording import printable


@click.command()
@output_options
@click.argument(
    "logs",
    metavar="LOG...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True),
)
def report(format_name: str, output: Path | None, logs: tuple[str, ...]) -> None:
    """Explain the cache misses in oneDNN and primcache verbose logs.

    Each LOG is a file, plain or gzip, or - for standard input.
    """
    if output and output.is_file() and any(n != "-" and output.samefile(n) for n in logs):
        raise click.UsageError(f"expected --output to differ from every LOG, got {output} as both")
    log = Log()
    with _progress(logs) as advance:
        for path in logs:
            try:
                log.read_path(path, advance)
            except OSError as error:
                raise click.ClickException(f"could not read {path}: {error.strerror}") from error
    result = figures(log)
    if log.readable_lines:
        write_report(Report(result), format_name, output, sys.stdout.buffer)
    if log.empty_sources:
        lines = [
            "expected lines that start with onednn_verbose, dnnl_verbose, mkldnn_verbose or "
            f"primcache_verbose, but found none to read in {', '.join(log.empty_sources)}.",
            *([] if log.readable_lines else result["notes"]),
            f"{NO_LINES_HELP}If they were set, {NEVER_CALLED}",
        ]
        raise click.ClickException("\n".join(map(printable, lines)))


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
