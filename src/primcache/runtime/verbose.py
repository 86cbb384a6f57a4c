"""Writes verbose lines to stderr or a file."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

import torch

import primcache
from primcache.events import LINE_EVENTS, LINE_FIELDS, LINE_PREFIX, Event, format_line
from primcache.runtime import library
from primcache.runtime.settings import Settings


class VerboseLog:
    """One process's lines under one configuration. Not thread-safe."""

    def __init__(self, config: Settings) -> None:
        """Raises ValueError if the file can't be opened."""
        self._config = config
        self._pid = os.getpid()
        self._has_header = False
        self._file = None
        if config.verbose_file is not None:
            path = os.fspath(config.verbose_file).replace("%p", str(self._pid))
            try:
                # Unbuffered and appending: a crash loses nothing, and processes can share it.
                self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            except OSError as error:
                raise ValueError(
                    f"verbose_file must be a path that can be written, got {path!r}: "
                    f"{error.strerror}"
                ) from None

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def write(self, event: Event | None, evicted: Sequence[Event]) -> None:
        lines = []
        everything = self._config.verbose >= 2
        if event is not None and (everything or event.outcome != "hit"):
            ran = event.outcome != "fallback"
            milliseconds = event.create_ms if ran else event.exec_ms
            lines.append(format_line(LINE_EVENTS[event.outcome], event, self._pid, milliseconds))
            if ran and everything:
                lines.append(format_line("exec", event, self._pid, event.exec_ms))
        lines += [format_line("evict", plan, self._pid, 0.0) for plan in evicted]
        if lines:
            self._emit("".join(lines) if self._has_header else self._header() + "".join(lines))
            self._has_header = True

    def _header(self) -> str:
        onednn = library.loaded()
        facts = (
            f"primcache v{primcache.__version__}",
            f"oneDNN v{onednn.version}" if onednn else "oneDNN none",
            f"torch v{torch.__version__}",
            f"isa:{onednn.isa if onednn else 'unknown'}",
            f"capacity:{self._config.capacity}",
            f"level:{self._config.verbose}",
            f"pid:{self._pid}",
        )
        return (
            f"{LINE_PREFIX},info,{','.join(facts)}\n"
            f"{LINE_PREFIX},info,template:{','.join(LINE_FIELDS)}\n"
        )

    def _emit(self, text: str) -> None:
        try:
            if self._file is None:
                print(text, end="", file=sys.stderr, flush=True)
            else:
                self._file.write(text.encode(errors="backslashreplace"))
        except (OSError, ValueError) as error:
            # The call has been computed, perhaps in place: a full disk must not lose its result.
            warnings.warn(f"primcache lost verbose lines: {error}", RuntimeWarning, stacklevel=1)
