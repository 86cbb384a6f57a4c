"""torch's own arguments and settings mean to a model what they mean in eager."""

import warnings

import pytest
import torch
from support.routes import on_default_kernels
from support.small_models import assert_same
from torch import nn


def assert_compiles(**arguments):
    model, input = nn.Linear(8, 8), torch.randn(3, 8)
    with torch.no_grad(), on_default_kernels(1):
        assert_same(torch.compile(model, backend="primcache", **arguments)(input), model(input))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
def test_the_backend_takes_any_mode_quietly(mode):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*primcache")
        assert_compiles(mode=mode)


def test_an_unknown_option_warns():
    with pytest.warns(UserWarning, match="unknown options: expected .*, got 'max_autotune'"):
        assert_compiles(options={"max_autotune": True})


def test_the_memory_format_follows_torchs_mkldnn_flag(accelerate):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv3d(4, 8, 3), nn.Conv3d(8, 8, 3))

    eager, fast, formats = make(), accelerate(make()), set()
    input = torch.randn(2, 4, 7, 7, 7).to(memory_format=torch.channels_last_3d)
    for is_enabled in (True, False, True):
        flags = torch.backends.mkldnn.flags(is_enabled, allow_tf32=None, fp32_precision=None)
        with flags, torch.no_grad(), on_default_kernels(2):
            actual, expected = fast(input), eager(input)
        assert_same(actual, expected)
        assert actual.stride() == expected.stride()
        formats.add(actual.stride())
    assert len(formats) == 2
