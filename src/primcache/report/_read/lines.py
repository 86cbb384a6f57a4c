"""A stream of bytes as numbered lines, however it was compressed, encoded or coloured."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, cast

import webencodings

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_LINE_LENGTH = 65_536
"""Characters. The longest real lines, concatenations of many tensors, have a few thousand."""

_BLOCK_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class DamagedArchiveError(Exception):
    """A gzip stream broke off. Everything before the damage has been delivered."""


class _CountingReader(io.RawIOBase):
    def __init__(self, source: IO[bytes], on_bytes: Callable[[int], object]) -> None:
        self._source = source
        self._on_bytes = on_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._source.read(len(view))
        view[: len(data)] = data
        self._on_bytes(len(data))
        return len(data)


def byte_blocks(source: IO[bytes], on_bytes: Callable[[int], object]) -> Iterator[bytes]:
    """The content of `source`, unzipped if it is gzip. `on_bytes` hears of each raw read."""
    reader = io.BufferedReader(_CountingReader(source, on_bytes), _BLOCK_BYTES)
    zipped = reader.peek(2).startswith(_GZIP_MAGIC)
    content = gzip.GzipFile(fileobj=reader) if zipped else reader
    try:
        while block := content.read1(_BLOCK_BYTES):
            yield block
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise DamagedArchiveError(str(error)) from error


def text_blocks(blocks: Iterable[bytes]) -> Iterator[str]:
    """Decode by the byte-order mark, or else as UTF-8; bytes that don't fit are replaced."""
    text, _ = webencodings.iter_decode(blocks, "utf-8", errors="replace")
    return cast("Iterator[str]", text)  # Its stubs count the encoding, which it has taken out.


def numbered_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each line with its number, NULs and colour codes removed.

    A carriage return ends a line too, since progress bars write no newline, but only newlines
    are numbered. Of a line past `MAX_LINE_LENGTH`, only a start that is past it too is kept.
    """
    number = 1
    unfinished = ""
    for block in blocks:
        # NULs fill the holes of a log truncated while open, and pad the ASCII that PowerShell's
        # >> appends. No verbose line has one of its own.
        text = unfinished + block.replace("\0", "")
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        text, unfinished = text[:end], text[end : end + MAX_LINE_LENGTH + 1]
        lines = _without_colour(text).replace("\r\n", "\n").split("\n")
        for offset, line in enumerate(lines):
            if "\r" in line:
                for part in line.split("\r"):
                    yield number + offset, part
            elif line:
                yield number + offset, line
        number += len(lines) - 1
    if unfinished:
        yield number, _without_colour(unfinished)


def _without_colour(text: str) -> str:
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text
