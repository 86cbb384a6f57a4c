"""Writes verbose lines to stderr or a file."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence

from primcache.observe.events import (
    LINE_FIELDS,
    LINE_PREFIX,
    PIPE_VARIABLE,
    Event,
    format_line,
    format_lines,
)


class VerboseLog:
    """One process's lines under one configuration. Not thread-safe."""

    def __init__(
        self, level: int, file: str | os.PathLike[str] | None, facts: Sequence[str]
    ) -> None:
        """`facts` open the first line. Raises ValueError if the file can't be opened."""
        self._level = level
        self._pid = os.getpid()
        self._header = (
            f"{LINE_PREFIX},info,{','.join(facts)},level:{level},pid:{self._pid}\n"
            f"{LINE_PREFIX},info,template:{','.join(LINE_FIELDS)}\n"
        )
        self._file = None
        if file is not None:
            path = os.fspath(file).replace("%p", str(self._pid))
            try:
                # Unbuffered and appending: a crash loses nothing, and processes can share it.
                self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            except OSError as error:
                raise ValueError(
                    f"verbose_file must be a path that can be written, got {path!r}: "
                    f"{error.strerror}"
                ) from None
        elif pipe := os.environ.get(PIPE_VARIABLE):
            # If `run` has ended, or this process may not reach its pipe, there is still stderr.
            with contextlib.suppress(OSError):
                descriptor = os.open(pipe, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
                os.set_blocking(descriptor, True)
                self._file = open(descriptor, "ab", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def write(self, event: Event | None, evicted: Sequence[Event]) -> None:
        lines = list(format_lines(event, self._pid, self._level)) if event else []
        lines += [format_line("evict", plan, self._pid, 0.0) for plan in evicted]
        if lines:
            self._emit(self._header + "".join(lines))
            self._header = ""

    def _emit(self, text: str) -> None:
        try:
            if self._file is None:
                print(text, end="", file=sys.stderr, flush=True)
            else:
                self._file.write(text.encode(errors="backslashreplace"))
        except (OSError, ValueError) as error:
            # The call has been computed, perhaps in place: a full disk must not lose its result.
            warnings.warn(f"primcache lost verbose lines: {error}", RuntimeWarning, stacklevel=1)
