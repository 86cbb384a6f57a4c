"""Shared libraries that stand for other people's, and the advice that errors give about them."""

import os
import re
import subprocess
import sys
import textwrap

# A NaN in the last row is lost if the threads of two OpenMP runtimes share the work.
RIGHT_IN_ONEDNN = """
import torch, primcache
from primcache.core import library
torch.set_num_threads(2)
x, images, weight = torch.randn(512, 512), torch.randn(1, 8, 9, 9), torch.randn(8, 8, 3, 3)
x[-1, 3] = torch.nan
with primcache.override(route="onednn", strict=True):
    torch.testing.assert_close(primcache.softmax(x), x.softmax(-1), equal_nan=True)
    torch.testing.assert_close(
        primcache.conv2d(images, weight), torch.conv2d(images, weight), atol=1e-4, rtol=1e-4
    )
print(library.loaded().version, library.loaded().path)
"""


def compile_library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", path, *flags]
    subprocess.run(command, input=textwrap.dedent(source), text=True, check=True)
    return str(path)


def after_following(message, program, folder=None, **environment):
    """Types a message's commands into a shell, and then runs a Python program in it."""
    commands = re.findall(r"`([^`]+)`", message.strip().splitlines()[-1])
    assert commands, message
    script = "\n".join([*(f"{command} >&2" for command in commands), 'exec "$0" -c "$1"'])
    return subprocess.run(
        ["sh", "-ec", script, sys.executable, program],
        cwd=folder,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
