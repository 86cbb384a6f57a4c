import pytest
import torch

import primcache
from primcache.core.front import front
from primcache.core.program import Kind
from primcache.models.capture import traces


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    traces._classes.clear()


def _compile(model):
    return torch.compile(model, backend="primcache", dynamic=True, fullgraph=True)


@pytest.fixture
def compile_model():
    return _compile


@pytest.fixture(params=[primcache.optimize, _compile], ids=["optimize", "backend"])
def accelerate(request):
    """Each of the two entry points."""
    return request.param


@pytest.fixture
def crossings(monkeypatch):
    """The number of steps of each program that has run, less the copies that it may not need."""
    counts, load_program, run_program = [], front.load_program, front.run_program

    def loading(program):
        return load_program(program), sum(value.kind == Kind.CALL for value in program.values)

    def counting(loaded, *rest):
        counts.append(loaded[1])
        if (outputs := run_program(loaded[0], *rest)) is None:
            counts.pop()
        return outputs

    monkeypatch.setattr(front, "load_program", loading)
    monkeypatch.setattr(front, "run_program", counting)
    return counts
