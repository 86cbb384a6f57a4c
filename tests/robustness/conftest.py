import pytest


@pytest.fixture(autouse=True)
def support_in_child_processes(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "tests"), prepend=":")
