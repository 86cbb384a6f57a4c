import math

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches
from support.dense import poisoned_results
from support.outcomes import in_onednn

from primcache.models.layers.pooling import max_pool


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(
    st.tuples(st.integers(1, 2), st.sampled_from([2, 16, 19]), *[st.integers(4, 21)] * 2),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 2),
    st.sampled_from([0.0, math.nan, math.inf, -math.inf]),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_any_pooling(shape, window, stride, padding, corner, memory_format):
    padding = tuple(min(pad, size // 2) for pad, size in zip(padding, window, strict=True))
    input = torch.randn(shape).contiguous(memory_format=memory_format) - 3
    input[0, 0, :4, :4] = corner
    with in_onednn(), poisoned_results():
        actual = max_pool(input, window, stride, padding)
    assert_matches(actual, F.max_pool2d(input, window, stride, padding), rtol=0, atol=0)
