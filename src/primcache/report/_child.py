"""Runs a program with verbose output on, between its own streams and ours. POSIX only."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import signal
import subprocess
import tempfile
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from primcache.observe.events import PIPE_VARIABLE
from primcache.report._sieve import Sieve

_VERBOSE_VARIABLES = ("ONEDNN_VERBOSE", "DNNL_VERBOSE", "MKLDNN_VERBOSE", "PRIMCACHE_VERBOSE")
_STDOUT, _STDERR = 1, 2
_POLL_SECONDS = 0.02
_READ_BYTES = 1 << 16
_INTERRUPT_GRACE_SECONDS = 1.0
_SIGNAL_STATUS_BASE = 128


@dataclass(frozen=True)
class Exit:
    status: int
    """As a shell gives it: 128 plus the signal's number for a program that was killed."""
    wall_ms: float


class _Channel:
    """One of the child's output streams on its way to one of ours."""

    def __init__(self, target: int, on_line: Callable[[str], None]) -> None:
        self._target = target
        self._sieve = Sieve(on_line)
        self.is_open = True
        self._heard_at = time.monotonic()
        if os.isatty(target):
            # On a pipe the program would drop its colours and hold its lines back.
            self._source, self.child_end = os.openpty()
            tty.setraw(self.child_end)
            self.copy_window_size()
        else:
            self._source, self.child_end = os.pipe()

    def fileno(self) -> int:
        return self._source

    def copy_window_size(self) -> None:
        if self.is_open and os.isatty(self._target):
            size = fcntl.ioctl(self._target, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def pump(self) -> None:
        try:
            data = os.read(self._source, _READ_BYTES)
        except OSError as error:
            if error.errno != errno.EIO:  # How a pseudo-terminal says that it has ended.
                raise
            data = b""
        if data:
            self._write(self._sieve.feed(data))
            self._heard_at = time.monotonic()
        else:
            self.close()

    def pause(self) -> None:
        self._write(self._sieve.release(time.monotonic() - self._heard_at))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            os.close(self._source)
            self._write(self._sieve.close())

    def _write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._target, data) :]
            except BlockingIOError:
                select.select([], [self._target], [])
            except OSError:
                # Our reader has gone, or the disk is full: the child's next write must fail too.
                self.close()
                return


class _Pipe:
    """A way for primcache's lines past whatever captures a program's streams, as pytest does."""

    def __init__(self, folder: str, on_line: Callable[[str], None]) -> None:
        self.path = os.path.join(folder, "lines")
        os.mkfifo(self.path, 0o600)
        # Open for writing too, so that it doesn't end between one process and the next.
        self._source = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        self._on_line = on_line
        self._unfinished = b""

    def fileno(self) -> int:
        return self._source

    def pump(self) -> None:
        """One read takes all that the pipe can hold."""
        with contextlib.suppress(BlockingIOError):
            data = self._unfinished + os.read(self._source, 16 * _READ_BYTES)
            *lines, self._unfinished = data.split(b"\n")
            for line in lines:
                self._on_line(line.decode(errors="replace"))

    def close(self) -> None:
        self.pump()
        os.close(self._source)


def run_verbosely(command: Sequence[str], on_line: Callable[[str], None]) -> Exit:
    """Run `command` to its end, passing verbose lines to `on_line` and all else through.

    Raises `OSError` if it can't be started. Must be called from the main thread.
    """
    with (
        tempfile.TemporaryDirectory(prefix="primcache-") as folder,
        contextlib.closing(_Pipe(folder, on_line)) as pipe,
    ):
        return _run(command, on_line, pipe)


def _run(command: Sequence[str], on_line: Callable[[str], None], pipe: _Pipe) -> Exit:
    # Buffering is left alone. oneDNN flushes C's stdout after each line, so a line arrives in one
    # write; with the stream unbuffered, as by PYTHONUNBUFFERED, printf may take several.
    environment = os.environ | dict.fromkeys(_VERBOSE_VARIABLES, "2")
    environment[PIPE_VARIABLE] = pipe.path
    environment.pop("PRIMCACHE_VERBOSE_FILE", None)
    # Where both of our streams lead to one place, one channel keeps their order.
    targets = [_STDOUT] if os.path.sameopenfile(_STDOUT, _STDERR) else [_STDOUT, _STDERR]
    channels = [_Channel(target, on_line) for target in targets]
    start = time.perf_counter()
    try:
        try:
            child = subprocess.Popen(
                command,
                env=environment,
                stdout=channels[0].child_end,
                stderr=channels[-1].child_end,
                close_fds=False,  # Keeps what our caller handed down, such as <(...).
            )
        finally:
            for channel in channels:
                os.close(channel.child_end)
        with _relayed_signals(child, channels) as interrupted:
            _pump(channels, pipe, child, interrupted)
            code = child.wait()
    finally:
        for channel in channels:
            channel.close()
    status = code if code >= 0 else _SIGNAL_STATUS_BASE - code
    return Exit(status, (time.perf_counter() - start) * 1000)


def _pump(
    channels: list[_Channel],
    pipe: _Pipe,
    child: subprocess.Popen[bytes],
    interrupted: threading.Event,
) -> None:
    """Copy until the child and every writer have finished. After an interrupt, wait less."""
    deadline = None
    while (waiting := [it for it in channels if it.is_open]) or child.poll() is None:
        sources: list[_Channel | _Pipe] = [pipe, *waiting]
        ready = select.select(sources, [], [], _POLL_SECONDS)[0]
        for source in ready:
            source.pump()
        for channel in waiting:
            if channel not in ready:
                channel.pause()
        if deadline is None and interrupted.is_set() and child.poll() is not None:
            deadline = time.monotonic() + _INTERRUPT_GRACE_SECONDS
        if deadline is not None and time.monotonic() > deadline:
            return


@contextlib.contextmanager
def _relayed_signals(
    child: subprocess.Popen[bytes], channels: list[_Channel]
) -> Iterator[threading.Event]:
    """Outlive the signals that would end the child, so that there can be a report."""
    interrupted = threading.Event()

    def relay(number: int, frame: object) -> None:
        interrupted.set()
        if number in (signal.SIGTERM, signal.SIGHUP):
            child.send_signal(number)
        elif not _is_in_foreground():
            # A terminal signals the child too. Another sender may have, and a second interrupt
            # at once would break into the child's clean-up.
            timer = threading.Timer(_INTERRUPT_GRACE_SECONDS, child.send_signal, [number])
            timer.daemon = True
            timer.start()

    def resize(number: int, frame: object) -> None:
        for channel in channels:
            channel.copy_window_size()

    endings = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.signal(number, relay) for number in endings}
    previous[signal.SIGWINCH] = signal.signal(signal.SIGWINCH, resize)
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
