import re
from pathlib import Path

import pytest
import torch
from support.outcomes import in_onednn

import primcache
from primcache.pytorch import huge_pages

PAGE = huge_pages.PAGE_BYTES

needs_huge_pages = pytest.mark.skipif(not PAGE, reason="the system has no transparent huge pages")


def asked_for(begin, size):
    """The stretches of these bytes that are marked for huge pages, whether or not they got them."""
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    marked = [(int(low, 16), int(high, 16)) for low, high, flags in mappings if " hg" in flags]
    return [
        (low - begin, high - begin) for low, high in marked if begin < high and low < begin + size
    ]


@needs_huge_pages
@pytest.mark.parametrize(("pages", "more"), [(1, 0), (1, 1), (3, -1)])
def test_only_full_pages_are_huge_and_they_go_with_the_tensor(pages, more):
    size = pages * PAGE + more
    memory = huge_pages.allocate(size).fill_(7)
    begin = memory.data_ptr()
    assert memory.nbytes == size
    assert begin % PAGE == 0
    assert asked_for(begin, size) == [(0, size // PAGE * PAGE)]
    del memory
    assert asked_for(begin, size) == []


@pytest.mark.parametrize("page", [PAGE, None], ids=["as here", "without huge pages"])
def test_a_large_packed_weight(page, monkeypatch):
    monkeypatch.setattr(huge_pages, "PAGE_BYTES", page)
    # Sums of small integers are exact in any order.
    input, weight = (torch.randint(-9, 9, (rows, 768)).float() for rows in (5, 1000))
    packed = primcache.pack(weight)
    with in_onednn():
        assert torch.equal(primcache.linear(input, packed), input @ weight.T)
    if page and page <= weight.nbytes:
        ((_, buffer),) = packed._layouts.values()
        assert asked_for(buffer.data_ptr(), buffer.nbytes)
