"""A stream of bytes as numbered lines, however it was compressed, encoded or coloured."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

from primcache.report._read.collectors import leading_tag

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_LINE_LENGTH = 65_536
"""Characters. The longest real lines, concatenations of many tensors, have a few thousand."""
DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
"""What the decompressors raise."""

_BLOCK_BYTES = 1 << 16
# These hand over all that comes before a cut, where the packages that wrap them lose a buffer.
_COMPRESSIONS: dict[bytes, tuple[str, Callable[[IO[bytes]], Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"BZh": ("bzip2", bz2.open),
    b"\xfd7zXZ": ("xz", lzma.open),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.open),
}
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


def decompressed(
    source: IO[bytes], on_bytes: Callable[[int], object], on_damage: Callable[[str], object]
) -> io.BufferedReader[Any]:
    """The content of `source`, as far as it is undamaged.

    `on_bytes` hears of each raw read, and `on_damage` of what ended a compressed stream early.
    """

    def read_source(size: int) -> bytes:
        data = source.read(size)
        on_bytes(len(data))
        return data

    reader = io.BufferedReader(_Reader(read_source), _BLOCK_BYTES)
    magic = next(filter(reader.peek(8).startswith, _COMPRESSIONS), None)
    if magic is None:
        return reader
    name, open_compressed = _COMPRESSIONS[magic]
    content = open_compressed(reader)

    def read_content(size: int) -> bytes:
        try:
            return b"" if content.closed else bytes(content.read1(size))
        except DAMAGE as error:
            if getattr(error, "errno", None):  # The disk's fault, not the content's.
                raise
            content.close()
            on_damage(f"a damaged {name} file, read up to the damage: {error}")
            return b""

    return io.BufferedReader(_Reader(read_content), _BLOCK_BYTES)


def text_blocks(content: io.BufferedReader[Any]) -> Iterator[str]:
    """Decode by the byte-order mark, or else as UTF-8; bytes that don't fit are replaced."""
    encoding = json.detect_encoding(content.peek(4))
    # These two are its guesses from NULs, which in a log are more often a hole.
    encoding = "utf-8" if encoding.endswith(("-le", "-be")) else encoding
    with io.TextIOWrapper(content, encoding, errors="replace", newline="") as text:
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
        end = text.rfind("\n") + 1
        if len(text) - end > MAX_LINE_LENGTH:
            end = max(end, text.rfind("\r") + 1)
        text, unfinished = text[:end], text[end : end + MAX_LINE_LENGTH + 1]
        has_returns = "\r" in text
        lines = _without_colour(text.replace("\r\n", "\n") if has_returns else text).split("\n")
        if has_returns:
            for offset, line in enumerate(lines, number):
                yield from _parts(offset, line) if "\r" in line else [(offset, line)]
        else:
            yield from enumerate(lines, number)
        number += len(lines) - 1
    yield from _parts(number, _without_colour(unfinished))


def _parts(number: int, line: str) -> Iterator[tuple[int, str]]:
    """A collector tags only the first part, but the same container wrote the others."""
    first, *others = line.split("\r")
    yield number, first
    tag = leading_tag(first)
    for part in others:
        yield number, part if leading_tag(part) else tag + part


def _without_colour(text: str) -> str:
    return _COLOUR_CODE.sub("", text) if "\x1b" in text else text
