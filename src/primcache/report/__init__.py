"""Reports on verbose logs: why oneDNN's and primcache's caches missed, and what to change.

Pure Python. Neither torch nor oneDNN is needed to read a log.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable
from typing import Any

from primcache.observe.events import LINE_PREFIX, Event, Totals, format_lines
from primcache.report._analyse.figures import figures
from primcache.report._analyse.omitted import add_omitted
from primcache.report._read.log import Log
from primcache.report._render.text import render_text

__all__ = ["Report", "from_events", "read"]


class Report:
    """A verdict and findings by cost. `str(report)` is the text for a terminal.

    Get one from `read` or from a recording.
    """

    def __init__(self, figures: dict[str, Any]) -> None:
        self._figures = figures

    def __str__(self) -> str:
        return render_text(self._figures)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as a copy that the caller may change.

        primcache's times include its oneDNN's, and ``create_ms`` includes lookups. The totals of
        ``graph`` overlap the others, and get no findings.

        ``warm_up`` is ``settled`` if the log's last third has at most one miss in 500 lines.
        Otherwise it is ``continuing``, ``too-short`` if this may be the first pass, or ``unknown``
        if hits weren't logged. Dynamic bypasses and those that build count as misses.

        ``needed_capacity`` is the least that avoids every rebuild in a replay.
        ``advised_capacity`` is a quarter more, or for oneDNN twice as much, because its nested
        primitives take entries unseen. Both are absent if a recording began too late.

        ``dynamic-shape`` takes eight sizes for one layer, or three or four for most, and
        ``reorders`` over 5% of the time.
        """
        return copy.deepcopy(self._figures)

    def to_html(self) -> str:
        """One self-contained page, with charts."""
        # Importing jinja2 takes longer than reading most logs.
        from primcache.report._render.page import render_html

        return render_html(self._figures)


def read(*paths: str | os.PathLike[str]) -> Report:
    """Report on log files, plain or compressed; ``-`` is standard input.

    Each file is taken to come from processes of its own. No content is an error: a log without
    verbose lines gives a report that says so, and one that can't be read as it was printed a
    report with ``failures``. Raises `OSError` if a file can't be read.

    A log may have any format from MKL-DNN 0.x on, in UTF-8, UTF-16 or UTF-32, and may be a gzip,
    bzip2, xz, zstd or zip file, which is read up to any damage. Lines may have text before their
    marker, or be in JSON or logfmt records, and are skipped beyond 65,536 characters. Processes
    are told apart by their version headers, and by what kubectl, stern, Docker, syslog, torchrun,
    mpirun, Ray or a JSON record adds.

    A reversed log with neither header nor lookups is read as if in order. UTF-8 after marked
    UTF-16 is not read, and unmarked UTF-16 loses a call site's letters beyond ASCII. oneDNN 1.0
    and 1.1 print no time for a GPU's executions at level 1, so those count as 0 ms.
    """
    if not paths:
        raise TypeError("read() expected at least one path, got none")
    log = Log()
    for path in paths:
        log.read_path(path)
    return Report(figures(log))


def from_events(events: Iterable[Event], omitted: Totals | None = None) -> Report:
    """Report on the calls of one process, as if they had been logged at level 2.

    `omitted` has the totals of further calls, for which a full recording kept no events.
    """
    log = Log()
    for number, event in enumerate(events, 1):
        for line in format_lines(event, 0, level=2):
            log.add_line("the recording", number, line)
        log.plans.counts["evictions"] += event.evictions
    if omitted and omitted.calls:
        log.add_line("the recording", 0, f"{LINE_PREFIX},info,")  # the layer has totals
        result = figures(log)
        add_omitted(result, omitted)
        return Report(result)
    result = figures(log)
    if not log.readable_lines:
        result["verdict"] = ["No operator was called."]
    return Report(result)
