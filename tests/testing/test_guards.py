import pytest
import torch

import primcache
from primcache.testing import expect_no_misses


def test_hits_in_place_calls_and_fallbacks_pass():
    primcache.softmax(torch.zeros(2, 3))
    with expect_no_misses() as recording:
        primcache.softmax(torch.zeros(2, 3))
        primcache.softmax_(torch.zeros(2, 4))
        primcache.softmax(torch.zeros(2, 5).double())
    assert [event.outcome for event in recording.events] == ["hit", "bypass", "fallback"]


@pytest.mark.parametrize(
    ("dynamic", "verdict"), [("auto", "miss:shape"), ("always", "bypass:dynamic")]
)
def test_a_new_shape_fails_with_its_site_and_the_report(dynamic, verdict):
    primcache.softmax(torch.zeros(2, 3))
    primcache.configure(bypass_dynamic=dynamic)
    with pytest.raises(AssertionError) as error, expect_no_misses() as recording:
        primcache.softmax(torch.zeros(2, 4))
    assert f"softmax {verdict} at {__file__}:" in str(error.value)
    assert "input dim 1: 3 -> 4" in str(error.value)
    assert str(recording.report()) in str(error.value)


def test_the_blocks_own_exception_is_not_masked():
    with pytest.raises(KeyError), expect_no_misses():
        raise KeyError(primcache.softmax(torch.zeros(2)))
