"""Takes verbose lines out of a program's output and leaves every other byte as it was."""

from __future__ import annotations

import re
from collections.abc import Callable

from primcache.report._read.fields import MARKERS
from primcache.report._read.lines import MAX_LINE_LENGTH

# A program that merely mentions a marker keeps its text: one of these must follow it.
_FIRST_FIELDS = (
    *("v", *"0123456789"),
    *("info", "create", "exec", "compile", "error", "warn"),
    *("primitive", "graph", "ukernel", "common"),
)
_OPENINGS = [(marker + field).encode() for marker in MARKERS for field in _FIRST_FIELDS]
_OPENING = re.compile(f"(?:{'|'.join(MARKERS)})(?:{'|'.join(_FIRST_FIELDS)})".encode())
_UNFINISHED_OPENINGS = {opening[:end] for opening in _OPENINGS for end in range(1, len(opening))}
_LONGEST_OPENING = max(map(len, _OPENINGS))


class Sieve:
    """Splits one stream, fed in pieces of any size.

    A verbose line runs from its marker through its newline. It may start in the middle of one of
    the program's lines, whose two halves then join up again.
    """

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._doubtful = b""
        self._line: bytes | None = None

    def feed(self, data: bytes) -> bytes:
        """The program's own bytes in `data`, less an end that may be the start of a marker."""
        data, self._doubtful = self._doubtful + data, b""
        own = []
        position = 0
        while position < len(data):
            if self._line is not None:
                newline = data.find(b"\n", position)
                end = len(data) if newline < 0 else newline
                self._line = (self._line + data[position:end])[: MAX_LINE_LENGTH + 1]
                position = end + 1
                if newline >= 0:
                    self._end_line()
            elif opening := _OPENING.search(data, position):
                own.append(data[position : opening.start()])
                position, self._line = opening.start(), b""
            else:
                starts = range(max(position, len(data) - _LONGEST_OPENING), len(data))
                end = next((at for at in starts if data[at:] in _UNFINISHED_OPENINGS), len(data))
                own.append(data[position:end])
                self._doubtful = data[end:]
                break
        return b"".join(own)

    def release(self) -> bytes:
        """Give up the bytes held back: the stream has paused, as it does after a prompt."""
        held, self._doubtful = self._doubtful, b""
        return held

    def close(self) -> bytes:
        """End the stream, passing on a verbose line that was cut short."""
        self._end_line()
        return self.release()

    def _end_line(self) -> None:
        if self._line is not None:
            self._on_line(self._line.decode(errors="replace"))
        self._line = None
