"""oneDNN may evict a kernel between its choice and its building."""

import pytest
import torch
import torch.nn.functional as F
from support.outcomes import in_onednn

import primcache
from primcache.core import native


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_fused_activation_survives(activation, monkeypatch):
    class AfterEviction(native.Plan):
        def __init__(self, steps):
            capacity = native.onednn_capacity()
            native.set_onednn_capacity(0)
            native.set_onednn_capacity(capacity)
            super().__init__(steps)

    weight = torch.randn(16, 24)
    packed = primcache.pack(weight)
    for rows in range(1, 30):
        input = torch.randn(rows, 24)
        primcache.linear(input, packed, activation=activation)
        primcache.clear()  # now only oneDNN's cache has the kernel
        with monkeypatch.context() as patch, in_onednn():
            patch.setattr(native, "Plan", AfterEviction)
            result = primcache.linear(input, packed, activation=activation)
        torch.testing.assert_close(result, getattr(F, activation)(F.linear(input, weight)))
