import os
import subprocess
import sys
import textwrap


def run_python(source, *, check=True, timeout=300, **environment):
    """Runs a program in a new interpreter, with these variables added to the environment."""
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    if check:
        assert finished.returncode == 0, finished.stderr[-4000:]
    return finished
