"""Runs the ``primcache`` command as a user would, in a process of its own."""

import contextlib
import os
import subprocess
import sys

PRIMCACHE = [sys.executable, "-m", "primcache"]


def primcache(*arguments, env=None, **options):
    command = [*PRIMCACHE, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, timeout=300, env=environment, **options)


def on_a_terminal(*arguments):
    """Everything the command shows when its output streams are a terminal."""
    screen, terminal = os.openpty()
    shown = b""
    with subprocess.Popen(
        [*PRIMCACHE, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    ):
        os.close(terminal)
        with contextlib.suppress(OSError):  # Reading a terminal that has closed raises.
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    return shown
