"""Takes whole verbose records out of a program's output and leaves every other byte as it was."""

from __future__ import annotations

import re
from collections.abc import Callable

from primcache.observe.events import LINE_FIELDS
from primcache.report._read.fields import MARKERS
from primcache.report._read.lines import MAX_LINE_LENGTH

# The reader of saved logs takes what it can get. Here a mistake loses a program's output, so a
# record must have the very form that its library prints, from the marker to the line's end.
_TIME = r"\d+(?:[.,]\d+)?(?:e[-+]\d+)?"
_HEAD = rf"(?:v\d+,)?(?:{_TIME},)?(?:(?:primitive|graph|ukernel|common),)?"
_TIMED = r"(?:exec|create|compile)[a-z_:]*"
_INFO = r"""
      (?:oneDNN|DNNL|Intel\S*\ MKL-DNN)\ v\d[\w.]*\ \([\w /]*\)(?:,[\w ,()-]*)?
    | cpu,runtime:\w+(?:,nthr:\d+)?
    | (?:cpu,isa:|Detected\ ISA\ is\ )[\w ,.()/+-]+
    | gpu,runtime:[\w+]+
    | gpu,(?:engine|gemm),[^"]+
    | graph,backend,\d+:\w+
    | (?:prim_)?template:[a-z_,]+
    | [\w ]+\ (?:is|are)\ (?:en|dis)abled
"""
_RECORD = re.compile(
    rf"""
      primcache_verbose,v1,(?:
          [a-z_:]+,(?:[^,]*,){{{len(LINE_FIELDS) - 3}}}\d+,{_TIME}
        | info,primcache\ v[^"]*,level:\d,pid:\d+
        | info,template:[a-z_,]+
      )
    | mkldnn_verbose,{_TIMED},(?:[^,"]*,){{6,}}{_TIME}
    | (?:onednn|dnnl|mkldnn)_verbose,{_HEAD}(?:
          {_TIMED},(?:[^,"]*,){{8,}}{_TIME}
        | info,(?:{_INFO})
        | (?:(?:create|exec|compile):[a-z_]+|warn|error),[^"]*\.[ch]pp:\d+
      )
    """.encode(),
    re.VERBOSE,
)
_MARKERS = [marker.encode() for marker in MARKERS]
_MARKED_LINE = re.compile(b"(?:%s)[^\n]*\n" % b"|".join(_MARKERS))
_UNFINISHED_MARKERS = {marker[:end] for marker in _MARKERS for end in range(1, len(marker))}
_LONGEST_MARKER = max(map(len, _MARKERS))

_PATIENCE_SECONDS = 0.1
_PATIENCE_IN_A_RECORD_SECONDS = 1.0


class Sieve:
    """Splits one stream, fed in pieces of any size.

    A record runs from its marker through its newline. It may start in the middle of one of the
    program's lines, whose two halves then join up again.
    """

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """The program's own bytes in `data`, less an end that may yet become a record."""
        data = self._held + data
        end = data.rfind(b"\n") + 1
        start = _last_marker(data, end)
        if start < 0 or len(data) - start > MAX_LINE_LENGTH:
            starts = range(max(end, len(data) - _LONGEST_MARKER), len(data))
            start = next((at for at in starts if data[at:] in _UNFINISHED_MARKERS), len(data))
        self._held = data[start:]
        return _MARKED_LINE.sub(self._sift, data[:end]) + data[end:start]

    def release(self, idle_seconds: float) -> bytes:
        """Give up the bytes held back, if the stream has paused as it does after a prompt."""
        is_in_record = self._held not in _UNFINISHED_MARKERS
        if idle_seconds < (_PATIENCE_IN_A_RECORD_SECONDS if is_in_record else _PATIENCE_SECONDS):
            return b""
        return self.close()

    def close(self) -> bytes:
        """The bytes held back: without its newline, nothing is a whole record."""
        held, self._held = self._held, b""
        return held

    def _sift(self, match: re.Match[bytes]) -> bytes:
        line = match[0]
        start = _last_marker(line, 0)
        record = line[start:-1].removesuffix(b"\r")
        if len(record) > MAX_LINE_LENGTH or not _RECORD.fullmatch(record):
            return line
        self._on_line(record.decode(errors="replace"))
        return line[:start]


def _last_marker(data: bytes, start: int) -> int:
    return max(data.rfind(marker, start) for marker in _MARKERS)
