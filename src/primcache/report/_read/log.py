"""Finds the marked lines in any number of sources and hands each to its layer."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import IO

from primcache.report._read.fields import MARKER, UnreadableLineError
from primcache.report._read.lines import MAX_LINE_LENGTH, numbered_lines, text_blocks, unzipped
from primcache.report._read.onednn import OneDnnLog
from primcache.report._read.plans import PlanLog

_EXCERPT_LENGTH = 160
_SUFFIX = "_verbose,"
# How the suffix reads in a UTF-16 file that was appended to: as UTF-8 at an even or an odd offset,
# and as UTF-16 that an odd number of bytes has put out of step.
_GARBLED_SUFFIX = re.compile(
    "|".join(
        part.decode(order)
        for part in (b"_verbose", b"verbose,")
        for order in ("utf-16-le", "utf-16-be")
    )
    + "|"
    + "verbose".encode("utf-16-le").decode("utf-16-be")
)


@dataclass(frozen=True)
class UnreadableLine:
    source: str
    line: int
    text: str


class Log:
    """Everything read so far."""

    def __init__(self) -> None:
        self.onednn = OneDnnLog()
        self.plans = PlanLog()
        self.onednn_lines = 0
        self.plan_lines = 0
        self.long_lines = 0
        self.unreadable_lines = 0
        self.first_unreadable: UnreadableLine | None = None
        self.empty_sources: list[str] = []
        """Those without a readable marked line."""
        self.damaged_sources: dict[str, str] = {}
        self.garbled_sources: dict[str, int] = {}
        """UTF-16 files that lose verbose lines to a change of encoding, and the line where."""

    @property
    def readable_lines(self) -> int:
        return self.onednn_lines + self.plan_lines

    def read_path(
        self, path: str | os.PathLike[str], on_bytes: Callable[[int], object] = lambda count: None
    ) -> None:
        """Add a file, or standard input for ``-``, as the output of processes of its own."""
        if path == "-":
            self._read("standard input", sys.stdin.buffer, on_bytes)
            return
        with open(os.fspath(path), "rb") as source:
            self._read(os.fspath(path), source, on_bytes)

    def _read(self, name: str, source: IO[bytes], on_bytes: Callable[[int], object]) -> None:
        self.onednn.start_file()
        self.plans.start_file()
        before = self.readable_lines
        content = unzipped(source, on_bytes, partial(self.damaged_sources.__setitem__, name))
        for number, line in numbered_lines(text_blocks(content)):
            self.add_line(name, number, line)
        if self.readable_lines == before:
            self.empty_sources.append(name)

    def add_line(self, source: str, number: int, line: str) -> None:
        """Add one line of any kind; those without a marker are passed over."""
        if not line.isascii() and _GARBLED_SUFFIX.search(line):
            self.garbled_sources.setdefault(source, number)
        if len(line) > MAX_LINE_LENGTH:
            self.long_lines += 1
            if marker := MARKER.search(line, 0, MAX_LINE_LENGTH):
                self._reject(source, number, line[marker.start() :])
            return
        marker = MARKER.search(line) if _SUFFIX in line else None
        while marker is not None:
            # A process that died in mid-line leaves the next writer's line glued to its own.
            start = marker.end()
            following = MARKER.search(line, start) if line.find(_SUFFIX, start) >= 0 else None
            name = marker[0]
            text = line[start : following.start()] if following else line[start:]
            try:
                if name == "primcache_verbose,":
                    self.plans.add(text)
                    self.plan_lines += 1
                else:
                    self.onednn.add(name, text)
                    self.onednn_lines += 1
            except UnreadableLineError:
                self._reject(source, number, name + text)
            marker = following

    def _reject(self, source: str, number: int, text: str) -> None:
        self.unreadable_lines += 1
        if self.first_unreadable is None:
            self.first_unreadable = UnreadableLine(source, number, text[:_EXCERPT_LENGTH])
