"""Builds a manylinux wheel into a folder: ``build_wheel.py FOLDER``. Needs the ``dev`` extra."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as drafts:
    # This makes an sdist and builds from that, so no stale file of the checkout gets in.
    source = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "build", "--outdir", drafts, source], check=True)
    (draft,) = Path(drafts).glob("*.whl")
    # The kernels must run on torch's OpenMP runtime. A copy would have a second pool of threads.
    repair = ["repair", "--exclude", "libgomp.so.1", "--wheel-dir", sys.argv[1], draft]
    with_patchelf = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    variables = os.environ | {"PATH": with_patchelf}
    subprocess.run([sys.executable, "-m", "auditwheel", *repair], check=True, env=variables)
