"""A torch that lacks a private name is refused at import, with the versions that work."""

import ast
import importlib
import re
import sys
from pathlib import Path

import pytest
from support.processes import run_python

import primcache
from primcache.pytorch import compat

ADVICE = r"expected torch 2.13 or 2.14, got 2\..*"


def bound_on_import():
    """Each private name that compat reads outside its functions, with the object that has it."""
    for statement in ast.parse(Path(compat.__file__).read_text()).body:
        if isinstance(statement, ast.ImportFrom) and "._" in statement.module:
            yield statement.module, statement.names[0].name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for node in ast.walk(statement):
                if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "_C":
                    yield "torch._C", node.attr


@pytest.mark.parametrize(("module", "name"), sorted(set(bound_on_import())))
def test_the_import_names_what_is_missing(module, name, monkeypatch):
    monkeypatch.delattr(sys.modules[module], name)
    monkeypatch.setattr(primcache, "pytorch", primcache.pytorch)
    for ours in ("primcache.pytorch", "primcache.pytorch.compat"):
        monkeypatch.delitem(sys.modules, ours)
    with pytest.raises(ImportError, match=ADVICE + name):
        importlib.import_module("primcache.pytorch")


def test_every_way_in_gives_the_advice():
    finished = run_python(
        """
        import importlib, torch, primcache
        from primcache.cli import main
        del torch._C._is_cow_tensor
        for way in (
            lambda: primcache.softmax,
            lambda: primcache.load_model,
            lambda: importlib.import_module("primcache.models.backend"),
        ):
            try:
                way()
            except ImportError as error:
                print(error)
        main(["doctor"])
        """,
        check=False,
    )
    assert len(re.findall(ADVICE, finished.stdout)) == 3
    assert re.match(f"Error: primcache {ADVICE}", finished.stderr)
