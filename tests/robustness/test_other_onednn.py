"""Beside, and in place of, real builds of oneDNN, which `make test-onednn313` provides."""

import os
import shutil

from support.libraries import RIGHT_IN_ONEDNN, after_following
from support.processes import run_python

from primcache.core import library

CONDA, INTEL_OPENMP = os.environ["CONDA_LIBRARY"], os.environ["IOMP_LIBRARY"]
OURS = f"3.2.0 {library.PRIVATE_COPY}\n"
ON_INTELS = {
    "PRIMCACHE_DNNL_LIBRARY": INTEL_OPENMP,
    "LD_LIBRARY_PATH": os.path.dirname(INTEL_OPENMP),
}


def test_a_build_for_intels_openmp_is_refused():
    message = run_python(RIGHT_IN_ONEDNN, check=False, **ON_INTELS).stderr
    assert "expected torch's OpenMP runtime" in message
    assert "libiomp5.so; two give wrong results" in message
    assert after_following(message, RIGHT_IN_ONEDNN, **ON_INTELS).stdout == OURS


def test_either_build_works_when_torch_too_runs_on_intels_openmp():
    runtime = os.path.join(os.path.dirname(INTEL_OPENMP), "libiomp5.so")
    assert run_python(RIGHT_IN_ONEDNN, LD_PRELOAD=runtime).stdout == OURS
    finished = run_python(RIGHT_IN_ONEDNN, LD_PRELOAD=runtime, **ON_INTELS)
    assert finished.stdout == f"3.2.0 {INTEL_OPENMP}\n"


def test_a_newer_onednn_in_the_global_scope_is_left_alone():
    program = f"import ctypes; ctypes.CDLL({CONDA!r}, ctypes.RTLD_GLOBAL)\n{RIGHT_IN_ONEDNN}"
    assert run_python(program).stdout == OURS


def test_the_advice_leads_from_no_library_to_a_working_one(tmp_path):
    (tmp_path / "conda").symlink_to(shutil.which(os.environ["MICROMAMBA"]))
    path = f"{tmp_path}:{os.environ['PATH']}"
    named = tmp_path / "onednn/lib/libdnnl.so.3"
    finished = after_following(library.HOW_TO_GET_ONE, RIGHT_IN_ONEDNN, tmp_path, PATH=path)
    if finished.returncode:  # as on Debian 12, whose C++ runtime is too old for it
        assert "LD_PRELOAD" in finished.stderr
        finished = after_following(
            finished.stderr, RIGHT_IN_ONEDNN, PRIMCACHE_DNNL_LIBRARY=str(named)
        )
    assert finished.stdout.endswith(f" {named}\n"), finished.stderr
