"""The examples, and the Python in the README, run as they stand."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import primcache

ROOT = Path(__file__).parents[1]


def onednn_calls(stats):
    return stats.calls - sum(stats.fallbacks.values())


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_runs_in_onednn(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path), "--small"])
    before = primcache.stats()
    runpy.run_path(str(path), run_name="__main__")
    during = primcache.stats() - before
    assert onednn_calls(during) == during.calls > 0


def test_demo_explains_each_miss_and_bypass(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    for expected in ("99 x hit", "100 x bypass:inplace", "miss:shape", "bypass:dynamic", "jit"):
        assert expected in printed


def test_readme_examples_run_in_onednn():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    before = primcache.stats()
    exec("\n".join(blocks), {})
    assert onednn_calls(primcache.stats() - before) > 0
