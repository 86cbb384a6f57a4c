import torch
from click.testing import CliRunner
from support.processes import run_python

import primcache
from primcache.cli import main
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
