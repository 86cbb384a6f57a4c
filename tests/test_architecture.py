"""The rules that hold the package's parts apart."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
SOURCES = {
    str(path.relative_to(ROOT / "src" / "primcache")): ast.parse(path.read_text())
    for path in (ROOT / "src" / "primcache").rglob("*.py")
}
NAMED_TUPLE = {"_replace", "_asdict", "_make", "_fields"}


def test_imports_point_one_way():
    """The contracts are in pyproject.toml."""
    program = "from importlinter.cli import lint_imports_command as main; main(['--no-cache'])"
    finished = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "3 kept, 0 broken" in finished.stdout


def test_no_modules_import_each_other_in_a_circle():
    """Imports for type checkers and inside functions count too."""
    imports = grimp.build_graph("primcache", cache_dir=None)
    sources = {name: imports.find_modules_directly_imported_by(name) for name in imports.modules}
    sources["primcache.core.native"].remove("primcache")  # stands for the extension
    assert len([*graphlib.TopologicalSorter(sources).static_order()]) > 100


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def our_private_names():
    names = set(NAMED_TUPLE)
    for node in (node for tree in SOURCES.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names.add(getattr(node, "attr", None) or getattr(node, "id", None))
    return names - {"_C"}


def foreign_private_names(tree, ours):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in ours:
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch" and any(map(is_private, path)):
                    yield ".".join(path)


def test_only_compat_has_torchs_private_names():
    ours = our_private_names()
    found = {name: set(foreign_private_names(tree, ours)) for name, tree in SOURCES.items()}
    assert len(found.pop("pytorch/compat.py")) > 20
    assert found.pop("pytorch/compat_dynamo.py")
    assert {name: names for name, names in found.items() if names} == {}


def test_the_detail_of_a_refusal_states_one_cause():
    details = [
        part.value
        for tree in SOURCES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("require", "Unsupported")
        for argument in node.args[1:]
        for part in ast.walk(argument)
        if isinstance(part, ast.Constant) and isinstance(part.value, str)
    ]
    assert len(details) > 20
    assert [detail for detail in details if " or " in detail] == []


@pytest.mark.heavy
@pytest.mark.parametrize("statement", ["primcache.softmax(torch.ones(2))", "primcache.optimize"])
def test_using_the_package_hooks_into_nothing_of_the_process(statement):
    program = f"""
import ctypes, torch
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
get_terminate = ctypes.CDLL("libstdc++.so.6")._ZSt13get_terminatev
get_terminate.restype = ctypes.c_void_p
before = get_terminate()
import primcache
{statement}
assert (get_terminate(), len(hooks)) == (before, 0)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
