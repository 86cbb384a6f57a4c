import pytest
import torch

import primcache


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
