import math

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from primcache.testing import strategies

SEARCH = settings(max_examples=2000, phases=[Phase.generate], derandomize=True)


def offsets(view):
    everything = torch.arange(view.untyped_storage().nbytes() // view.element_size())
    return everything.as_strided(view.shape, view.stride(), view.storage_offset()).flatten()


def shared(first, second):
    return int(torch.isin(offsets(first), offsets(second)).sum())


TENSORS = {
    "0-d": lambda x: x.dim() == 0,
    "permuted": lambda x: not x.is_contiguous() and x.mT.is_contiguous() if x.dim() > 1 else False,
    "gapped": lambda x: offsets(x).max() - offsets(x).min() >= x.numel(),
    "broadcast": lambda x: len(offsets(x).unique()) < x.numel(),
    "odd stride": lambda x: x.is_contiguous() and x.stride() != torch.empty(x.shape).stride(),
    "nan": lambda x: x.isnan().any(),
}
OVERLAPS = {
    "same": lambda a, b: a.numel() > 1 and torch.equal(offsets(a), offsets(b)),
    "partial": lambda a, b: 0 < shared(a, b) < a.numel(),
    "permuted": lambda a, b: shared(a, b) == a.numel() and (offsets(a) != offsets(b)).any(),
    "interleaved": lambda a, b: (
        not shared(a, b) and offsets(a).min() < offsets(b).min() < offsets(a).max()
    ),
    "adjacent": lambda a, b: offsets(a).max() + 1 == offsets(b).min(),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_tensors_come_in_every_kind(kind):
    assert TENSORS[kind](find(strategies.tensors(special=True), TENSORS[kind], settings=SEARCH))


@pytest.mark.parametrize("kind", OVERLAPS)
def test_views_overlap_in_every_way(kind):
    holds = OVERLAPS[kind]
    found = find(strategies.overlapping_views(), lambda case: holds(*case.views), settings=SEARCH)
    assert holds(*found.views)


@given(strategies.overlapping_views(count=3))
def test_first_view_is_a_destination_and_all_have_a_margin(case):
    assert len(offsets(case.views[0]).unique()) == case.views[0].numel()
    for view in case.views:
        assert 0 < offsets(view).min() <= offsets(view).max() < len(case.buffer) - 1


@given(strategies.shapes(min_rank=2, max_rank=3, min_side=2, max_elements=100), st.data())
def test_arguments_are_respected(shape, data):
    assert len(shape) in (2, 3)
    assert min(shape) >= 2
    assert math.prod(shape) <= 100
    assert torch.broadcast_shapes(data.draw(strategies.broadcastable_to(shape)), shape) == shape
    tensor = data.draw(strategies.tensors(shape, torch.bfloat16, broadcast=False))
    assert (tensor.shape, tensor.dtype) == (shape, torch.bfloat16)
    assert tensor.isfinite().all()
    assert len(offsets(tensor).unique()) == tensor.numel()


def test_impossible_bounds_are_refused():
    with pytest.raises(ValueError, match="min_rank=3, max_rank=2"):
        find(strategies.shapes(min_rank=3, max_rank=2), bool)
