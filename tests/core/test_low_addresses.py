"""A Python that is not position-independent, such as Debian's, has its heap at a low address."""

import mmap
import platform

import pytest
import torch
from support.outcomes import in_our_kernel

import primcache
from primcache.core.binding import Binding
from primcache.core.front import front

MAP_32BIT = 0x40


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has MAP_32BIT")
@pytest.mark.parametrize("offset", [0, 64])
def test_a_tensor_at_a_low_address_takes_the_native_route(offset, monkeypatch):
    memory = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | MAP_32BIT)
    low = torch.frombuffer(memory, dtype=torch.float32)[offset : offset + 128].view(4, 32)
    high = torch.randn(4, 32)
    low.copy_(high)
    assert low.data_ptr() < 2**32
    assert front.is_plain(low)

    primcache.softmax(high)
    before = primcache.stats()
    monkeypatch.setattr(Binding, "__init__", lambda *_: pytest.fail("a known signature was new"))
    with in_our_kernel("softmax"):
        torch.testing.assert_close(primcache.softmax(low), high.softmax(-1))
    assert (primcache.stats() - before).hits == 1
