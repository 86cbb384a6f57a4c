import os

import pytest
import torch
from click.testing import CliRunner
from support.processes import run_python

import primcache
from primcache.cli import cpus, main
from primcache.core import library


def test_doctor_shows_library_isa_threads_and_dtypes():
    torch.set_num_threads(3)
    primcache.configure(capacity=77, max_isa="avx2")
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0, result.output
    facts = {line[:14].strip(): line[14:] for line in result.output.splitlines()}
    onednn = library.loaded()
    assert facts["library"] == f"oneDNN {onednn.version}, OpenMP, {onednn.path}"
    assert (facts["ISA"], facts["threads"]) == (onednn.isa, "3")
    assert facts["dtypes"].startswith("float32 in oneDNN")
    assert facts["dtypes"].endswith("float64 falls back")
    assert "softmax primcache:softmax, layer_norm " in facts["bfloat16"]
    assert facts["as int8"].startswith("linear primcache:int8, conv2d ")
    assert facts["as bfloat16"].startswith("linear primcache:16-bit, conv2d ")
    assert facts["float32 model"] == "linear primcache:product, conv2d primcache:product"
    assert "by torch" not in result.output
    assert "capacity=77" in facts["settings"]
    assert facts["softmax"].startswith("jit:")
    assert facts["softmax"].endswith("matches torch")


def test_doctor_says_how_to_get_a_library(monkeypatch):
    monkeypatch.setattr(library, "loaded", lambda: None)
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1
    assert library.HOW_TO_GET_ONE in result.output


def test_doctor_reports_a_bad_variable_without_a_traceback():
    program = "from primcache.cli import main; main(['doctor'])"
    finished = run_python(program, check=False, PRIMCACHE_CAPACITY="lots")
    assert finished.returncode == 1
    assert finished.stderr.startswith("Error: PRIMCACHE_CAPACITY (capacity) must be an integer")


MOUNT = r"{}/with\040space"
V2 = "0::/pod/app", f"/ {MOUNT} rw - cgroup2 cgroup2 rw"
V2_OWN_NAMESPACE = "0::/", V2[1]
V1 = "3:cpuset:/other\n2:cpu,cpuacct:/pod/app", f"/ {MOUNT} rw - cgroup none rw,cpu,cpuacct"
V1_IN_DOCKER = V1[0], f"/pod/app {MOUNT} ro master:9 - cgroup cgroup rw,cpuacct,cpu"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}", f"{folder}/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("system", "files", "quota", "advised"),
    [
        (V2, {"pod/app/cpu.max": "250000 100000"}, "a quota of 2.5", 2),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "50000 100000"}, "a quota of 0.5", 1),
        (V2, {"pod/app/cpu.max": "9 1", "pod/cpu.max": "8 1"}, "a quota of 8", 4),
        (V2, {"pod/app/cpu.max": "max 100000", "other/cpu.max": "1 1"}, "no quota", 4),
        (V2, {"pod/app/cpu.max": "", "pod/cpu.max": "1 0", "../cpu.max": "1 1"}, "no quota", 4),
        (V2_OWN_NAMESPACE, {"cpu.max": "300000 100000"}, "a quota of 3", 3),
        (V1, v1("pod/app", 150000) | v1("other", 50000), "a quota of 3", 3),
        (V1, v1("pod/app", -1), "no quota", 4),
        (V1_IN_DOCKER, v1(".", 100000), "a quota of 2", 2),
        (None, {}, "no quota", 4),
    ],
)
def test_doctor_says_how_many_threads_a_container_allows(
    system, files, quota, advised, tmp_path, monkeypatch
):
    if system:
        (tmp_path / "cgroup").write_text(f"{system[0]}\n")
        (tmp_path / "mountinfo").write_text(f"30 25 0:26 {system[1].format(tmp_path)}\n")
    for name, content in files.items():
        path = tmp_path / "with space" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    monkeypatch.setattr(cpus, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5})
    for threads in (5, advised):
        torch.set_num_threads(threads)
        result = CliRunner().invoke(main, ["doctor"])
        assert result.exit_code == 0, result.output
        assert f"4 in the affinity mask, {quota}\n" in result.output
        assert (f"set OMP_NUM_THREADS={advised}" in result.output) == (threads == 5)


def test_a_mount_with_unusual_spaces_hides_no_quota(tmp_path, monkeypatch):
    mount = tmp_path / "no\xa0break\u2028line"
    mount.mkdir()
    (mount / "cpu.max").write_text("3 1\n")
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "mountinfo").write_text(f"30 25 0:26 / {mount} rw - cgroup2 cgroup2 rw\n")
    monkeypatch.setattr(cpus, "PROCESS", tmp_path)
    assert cpus.limits().quota == 3
