"""What differs on oneDNN 3.13, which `make test-onednn313` provides."""

import pytest
import torch

import primcache
from primcache.core import library


def test_the_newer_library_is_in_use():
    assert library.loaded().version.startswith("3.13.")


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "dim"), [((8, 40, 64), 1), ((2, 19, 7, 9), 1), ((33, 50), 0)])
def test_softmax_over_a_middle_axis_is_one_kernel_with_no_copy(name, shape, dim):
    x = torch.randn(shape)
    expected = getattr(torch, name)(x, dim)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with primcache.override(route="onednn"), primcache.record() as recording, profile:
        result = getattr(primcache, name)(x, dim)
        getattr(primcache, name + "_")(x, dim)

    assert [event.outcome for event in recording.events] == ["miss", "bypass"]
    assert all(event.impl.startswith("jit:") for event in recording.events)
    profiled = {event.name for event in profile.events()}
    assert f"primcache::{name}" in profiled
    assert "aten::copy_" not in profiled
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(x, expected)
