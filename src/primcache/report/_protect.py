"""Tells which files a report must not replace."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from primcache.report._read.fields import MARKER
from primcache.report._read.lines import decompressed, numbered_lines, text_blocks

_REPORT_START = re.compile(
    rb'\{\s+"version": \d+,\s+"onednn"'
    rb"|<!doctype html>.*<title>primcache report"
    rb"|(?:primcache|oneDNN)[^\n:]*: [^\n]* (?:building|executing|compiling)"
    rb"|No primitive was built|The program printed no verbose lines|Expected (?:whole )?verbose",
    re.DOTALL,
)
_START_BYTES = 1024


def reason_to_keep(path: Path, inputs: Iterable[str | int]) -> str | None:
    """What an existing file is, if it is a log or among `inputs`: paths or file descriptors."""
    if not path.is_file():
        return None
    for each in inputs:
        with contextlib.suppress(OSError, ValueError):  # An argument need not name a file.
            if os.path.samestat(path.stat(), os.stat(each)):
                return "one of the command's own files"
    try:
        return "a log" if _is_log(path) else None
    except OSError as error:
        return f"perhaps a log, which can't be read ({error.strerror})"


def _is_log(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
        is_report = _REPORT_START.match(start)
        # Archives are logs' too, and no report is written as one.
        if start and not is_report and {".log", ".zip"} & set(path.suffixes):
            return True
        file.seek(0)
        content = decompressed(file, lambda count: None, lambda damage: None)
        # A report may quote a marked line, but never at the start of one of its own.
        find = MARKER.match if is_report else MARKER.search
        return any(find(line) for _, line in numbered_lines(text_blocks(content)))
