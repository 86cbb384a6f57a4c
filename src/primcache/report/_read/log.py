"""Finds the marked lines in any number of sources and hands each to its layer."""

from __future__ import annotations

import os
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import IO

from primcache.report._read import order
from primcache.report._read.collectors import unwrap
from primcache.report._read.fields import MARKER, UnreadableLineError
from primcache.report._read.lines import (
    DAMAGE,
    MAX_LINE_LENGTH,
    decompressed,
    numbered_lines,
    text_blocks,
)
from primcache.report._read.onednn import OneDnnLog
from primcache.report._read.plans import PlanLog

_EXCERPT_LENGTH = 160
_SUFFIX = "_verbose,"
_ZIP_MAGIC = b"PK\x03\x04"
_MOST_UNDECODED_SHARE = 0.1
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


@dataclass
class Source:
    """How the reading of one file, archive or stream went."""

    name: str
    readable_lines: int = 0
    has_calls: bool = False
    """Whether any of those lines is more than a header or a remark."""
    unreadable_lines: int = 0
    widest_unreadable: int = 0
    is_reversed: bool = False
    obstacle: str = ""
    """What the source is, if that is not text that can be read."""
    sample: list[str] = field(default_factory=list)
    last: str = ""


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
        self.sources: list[Source] = []
        """Those that `read_path` was given."""
        self.damaged_sources: dict[str, str] = {}
        self.garbled_sources: dict[str, int] = {}
        """UTF-16 files that lose verbose lines to a change of encoding, and the line where."""
        self._source = Source("")
        self._writer = ""

    @property
    def readable_lines(self) -> int:
        return self.onednn_lines + self.plan_lines

    def read_path(
        self, path: str | os.PathLike[str], on_bytes: Callable[[int], object] = lambda count: None
    ) -> None:
        """Add a file, or standard input for ``-``, as the output of processes of its own."""
        source = self._source = Source("standard input" if path == "-" else os.fspath(path))
        lines, calls = self.readable_lines, self._calls()
        if path == "-":
            self._read(source.name, sys.stdin.buffer, on_bytes)
        else:
            with open(source.name, "rb") as file:
                if file.seekable() and file.peek(4).startswith(_ZIP_MAGIC):
                    self._read_archive(file)
                    on_bytes(os.path.getsize(path))
                else:
                    self._read(source.name, file, on_bytes)
        source.readable_lines, source.has_calls = self.readable_lines - lines, self._calls() > calls
        self.sources.append(source)

    def _calls(self) -> int:
        return self.onednn.calls + self.plans.calls

    def _read_archive(self, file: IO[bytes]) -> None:
        source = self._source
        try:
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    with archive.open(member) as content:
                        self._read(f"{source.name}/{member.filename}", content, lambda count: None)
        except (*DAMAGE, RuntimeError, ValueError) as error:  # RuntimeError: it is encrypted.
            source.obstacle = f"a zip archive that can't be unpacked: {error}"
            self.damaged_sources[source.name] = source.obstacle

    def _read(self, name: str, file: IO[bytes], on_bytes: Callable[[int], object]) -> None:
        self.onednn.start_file()
        self.plans.start_file()
        self._switch_to("")
        source = self._source
        content = decompressed(file, on_bytes, partial(self.damaged_sources.__setitem__, name))
        start = content.peek(len(_ZIP_MAGIC))
        if start.startswith(_ZIP_MAGIC):
            source.obstacle = "a zip archive, which is read only as a file of its own"
            return
        if start.decode(errors="replace").count("\ufffd") > len(start) * _MOST_UNDECODED_SHARE:
            source.obstacle = (
                "binary data. If it is compressed, only gzip, bzip2, xz, zstd and zip are read: "
                "unpack it first"
            )
        add_line = self.add_line
        for number, line in numbered_lines(text_blocks(content)):
            add_line(name, number, line)
        source.is_reversed |= order.is_reversed(source.sample, source.last)
        source.sample = []

    def add_line(self, name: str, number: int, line: str) -> None:
        """Add one line of any kind; those without a marker are passed over."""
        if not line.isascii() and _GARBLED_SUFFIX.search(line):
            self.garbled_sources.setdefault(name, number)
        width = len(line)
        if width > MAX_LINE_LENGTH:
            self.long_lines += 1
            if marker := MARKER.search(line, 0, MAX_LINE_LENGTH):
                self._reject(name, number, line[marker.start() :], width)
            return
        writer = ""
        marker = MARKER.match(line)
        if marker is None:
            marker = MARKER.search(line) if _SUFFIX in line else None
            if marker is None:
                return
            writer, line = unwrap(line, marker.start())
        if writer != self._writer:
            self._switch_to(writer)
        kind, source = marker[0], self._source
        text = line[len(kind) :]
        while True:
            # A process that died in mid-line leaves the next writer's line glued to its own.
            following = MARKER.search(text) if _SUFFIX in text else None
            if following:
                text = text[: following.start()]
            if "\n" in text:
                text = text[: text.index("\n")]
            try:
                if kind == "primcache_verbose,":
                    self.plans.add(text)
                    self.plan_lines += 1
                else:
                    self.onednn.add(kind, text)
                    self.onednn_lines += 1
            except UnreadableLineError:
                self._reject(name, number, kind + text, width)
            else:
                source.last = text
                if len(source.sample) < order.SAMPLE_LINES:
                    source.sample.append(text)
            if following is None:
                return
            kind, text = following[0], following.string[following.end() :]

    def _switch_to(self, writer: str) -> None:
        self._writer = writer
        self.onednn.switch_to(writer)
        self.plans.switch_to(writer)

    def _reject(self, name: str, number: int, text: str, width: int) -> None:
        self.unreadable_lines += 1
        self._source.unreadable_lines += 1
        self._source.widest_unreadable = max(self._source.widest_unreadable, width)
        if self.first_unreadable is None:
            self.first_unreadable = UnreadableLine(name, number, text[:_EXCERPT_LENGTH])
