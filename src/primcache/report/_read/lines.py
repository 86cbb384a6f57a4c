"""A stream of bytes as numbered lines, however it was compressed, encoded or coloured."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING

from bs4.dammit import EncodingDetector

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_LINE_LENGTH = 65_536
"""Characters. The longest real lines, concatenations of many tensors, have a few thousand."""

_BLOCK_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _Reader(io.RawIOBase):
    """A stream that takes its bytes from a function."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._read(len(view))
        view[: len(data)] = data
        return len(data)


def unzipped(
    source: IO[bytes], on_bytes: Callable[[int], object], on_damage: Callable[[str], object]
) -> io.RawIOBase:
    """The content of `source`, unzipped if it is gzip, and then only as far as it is undamaged.

    `on_bytes` hears of each raw read, and `on_damage` of what ended a gzip stream early.
    """

    def read_source(size: int) -> bytes:
        data = source.read(size)
        on_bytes(len(data))
        return data

    reader = io.BufferedReader(_Reader(read_source), _BLOCK_BYTES)
    content = gzip.GzipFile(fileobj=reader) if reader.peek(2).startswith(_GZIP_MAGIC) else reader

    def read_content(size: int) -> bytes:
        try:
            return b"" if content.closed else content.read1(size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            content.close()
            on_damage(str(error))
            return b""

    return _Reader(read_content)


def text_blocks(content: io.RawIOBase) -> Iterator[str]:
    """Decode by the byte-order mark, or else as UTF-8; bytes that don't fit are replaced."""
    buffered = io.BufferedReader(content, _BLOCK_BYTES)
    _, encoding = EncodingDetector.strip_byte_order_mark(buffered.peek(4))
    with io.TextIOWrapper(buffered, encoding or "utf-8", errors="replace", newline="") as text:
        while block := text.read(_BLOCK_BYTES):
            yield block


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
