import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import __version_info__ as hypothesis_version

_COMMON = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("brief", max_examples=8, derandomize=True, **_COMMON)
settings.register_profile("quick", max_examples=40, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=2000, print_blob=True, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Hypothesis also draws literals from whichever of our modules a worker has imported so far, which
# would give a seeded test other examples in each run.
if settings().derandomize and hypothesis_version >= (6, 131):
    from hypothesis.internal.conjecture import providers

    _NO_CONSTANTS = providers.Constants()
    providers._get_local_constants = lambda: _NO_CONSTANTS

_DEFAULTS = {
    "capacity": 1024,
    "bypass_inplace": "calls",
    "bypass_dynamic": "auto",
    "route": "fastest",
    "strict": False,
    "verbose": 0,
    "verbose_file": None,
    "onednn_capacity": None,
    "max_isa": os.environ.get("PRIMCACHE_MAX_ISA") or None,
}


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, help="torch's thread count for the whole run")


def pytest_collection_finish():
    wanted = settings.get_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
    assert settings().max_examples == wanted.max_examples, "an import has replaced the profile"


def pytest_configure(config):
    if threads := config.getoption("--threads"):
        import torch

        torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def fresh_state():
    """Every test starts with an empty cache, default settings and the same random numbers."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    import primcache

    threads = torch.get_num_threads()
    torch.default_generator.manual_seed(0)  # torch.manual_seed formats a traceback for each device
    primcache.clear()
    yield
    torch.set_num_threads(threads)
    primcache.configure(**_DEFAULTS)


@pytest.fixture
def few_threads(fresh_state):
    """Keeps a test of small tensors quick on a machine of many cores."""
    import torch

    torch.set_num_threads(min(4, torch.get_num_threads()))
