"""The examples, and the Python in the README and the recipes, run as they stand."""

import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import settings

import primcache

ROOT = Path(__file__).parents[1]


def planned_calls(stats):
    return stats.calls - sum(stats.fallbacks.values())


@pytest.mark.parametrize(
    "path",
    sorted(
        set(ROOT.glob("examples/*.py"))
        - {ROOT / "examples" / f"{it}.py" for it in ("demo", "embed_parquet")}
    ),
    ids=lambda path: path.stem,
)
def test_example_runs_plans(path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path), "--small"])
    before = primcache.stats()
    runpy.run_path(str(path), run_name="__main__")
    during = primcache.stats() - before
    assert planned_calls(during) == during.calls > 0


def test_demo_explains_each_miss_and_bypass(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--small"])
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    for expected in ("99 x hit", "100 x bypass:inplace", "miss:shape", "bypass:dynamic", "jit"):
        assert expected in printed
    assert printed.count("on primcache:softmax") == printed.count("with the same outcomes") == 4


def blocks_in(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def python_blocks(page):
    return "\n".join(blocks_in((ROOT / page).read_text()))


_SECTIONS = re.split(r"^##+ ", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)
RECIPES = [
    (section.partition("\n")[0], source) for section in _SECTIONS for source in blocks_in(section)
]


@pytest.mark.heavy
@pytest.mark.parametrize("source", [pytest.param(source, id=title) for title, source in RECIPES])
def test_a_recipe_passes_its_own_assertions(source, tmp_path):
    assert len(RECIPES) == 4
    assert "assert" in source
    (tmp_path / "recipe.py").write_text(source)
    finished = subprocess.run(
        [sys.executable, tmp_path / "recipe.py"], capture_output=True, text=True, cwd=tmp_path
    )
    assert finished.returncode == 0, finished.stderr


def test_the_readmes_example_runs_plans_and_prints_what_it_says(capsys):
    source, before = python_blocks("README.md"), primcache.stats()
    exec(source, {})
    assert planned_calls(primcache.stats() - before) == 6
    printed = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    assert printed == re.findall(r"^# (.*)", source, re.MULTILINE)


def test_the_testing_pages_tests_pass_on_a_slow_machine(tmp_path, monkeypatch, request):
    # Hypothesis's own deadline and health checks, which our profiles turn off.
    ours = settings()
    settings.register_profile("ours", ours)
    settings.register_profile("users", ours, deadline=200, suppress_health_check=())
    request.addfinalizer(lambda: settings.load_profile("ours"))
    settings.load_profile("users")
    clock, start = time.perf_counter, time.perf_counter()
    monkeypatch.setattr(time, "perf_counter", lambda: start + (clock() - start) * 10_000)

    (tmp_path / "page.py").write_text(python_blocks("docs/testing.md"))
    before, names = primcache.stats(), runpy.run_path(str(tmp_path / "page.py"))
    names["test_add_in_place"]()
    names["test_serving_is_warm"]()
    assert planned_calls(primcache.stats() - before) > 2
