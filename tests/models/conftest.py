import pytest
import torch

import primcache
from primcache.core.front import front


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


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
    """The number of calls in each run that has been performed."""
    counts, link_run, perform_run = [], front.link_run, front.perform_run
    monkeypatch.setattr(front, "link_run", lambda calls: (link_run(calls), len(calls)))

    def counting(links, *rest):
        counts.append(links[1])
        perform_run(links[0], *rest)

    monkeypatch.setattr(front, "perform_run", counting)
    return counts
