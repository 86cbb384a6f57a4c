import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_format
from support.dense import assert_same_specials, assert_within, poisoned_results
from support.outcomes import in_onednn

import primcache
from primcache.models.layers.attention import attention

lengths = st.integers(2, 40) | st.sampled_from([64, 129])


def heads_of(batch, heads, length, width, layout):
    if layout == "dense":
        return torch.randn(batch, heads, length, width)
    if layout == "positions first":
        return torch.randn(length, batch, heads, width).permute(1, 2, 0, 3)
    return torch.randn(batch, length, 3 * heads, width)[:, :, heads : 2 * heads].transpose(1, 2)


@st.composite
def calls(draw):
    batch, heads = draw(st.sampled_from([1, 2, 5])), draw(st.sampled_from([1, 3, 8]))
    queries, keys, width = draw(lengths), draw(lengths), draw(st.sampled_from([2, 5, 16, 33]))
    layouts = st.sampled_from(["dense", "positions first", "joined"])
    tensors = [heads_of(batch, heads, n, width, draw(layouts)) for n in (queries, keys, keys)]
    sizes = [draw(st.sampled_from([1, size])) for size in (batch, heads, queries)]
    mask = torch.randn(*sizes[draw(st.sampled_from([0, 2])) :], keys)
    mask[..., 0] = 1  # every row keeps a key
    masks = [None, mask > 0, mask, mask.masked_fill(mask < 0, -math.inf)]
    return *tensors, masks[draw(st.integers(0, 3))], draw(st.sampled_from([None, 0.3, -1.0]))


def assert_attention(actual, query, key, value, mask, scale):
    """The bound of the products and of the softmax, each carried through to the result."""
    eager = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    assert_same_format(actual, eager)
    query, key, value = query.double(), key.double(), value.double()
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    exact, size = (
        F.scaled_dot_product_attention(query, key, values, mask, scale=scale)
        for values in (value, value.abs())
    )
    scores = (query.abs() @ key.abs().mT).amax(-1, keepdim=True)
    roundings = 2 * (query.shape[-1] + 2) * scores + 2 * key.shape[2]
    assert_within(actual, exact, roundings * 2.0**-24 * size)


@given(calls())
def test_any_attention(call):
    with in_onednn(), poisoned_results():
        actual = attention(*call)
    assert_attention(actual, *call)


@given(calls(), st.integers(0, 2), st.sampled_from([math.nan, math.inf, -math.inf, 3e38]))
def test_special_values_land_where_eager_has_them(call, operand, special):
    call[operand][0, 0, -1, -1] = special
    with in_onednn():
        actual = attention(*call)
    assert_same_specials(actual, F.scaled_dot_product_attention(*call[:4], scale=call[4]))


def test_a_row_without_keys_is_zero_as_in_eager():
    tensors, mask = torch.randn(3, 2, 2, 9, 8), torch.ones(9, 9).bool().tril(-1)
    with in_onednn():
        actual = attention(*tensors, mask, None)
    assert not actual[:, :, 0].any()
    torch.testing.assert_close(actual, F.scaled_dot_product_attention(*tensors, mask))


def test_a_batch_is_taken_in_groups():
    call = *torch.randn(3, 7, 4, 150, 8), torch.rand(7, 1, 1, 150) < 0.8, None
    with in_onednn(), poisoned_results():
        actual = attention(*call)
    assert_attention(actual, *call)


@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (9, 513)])
def test_torch_takes_the_lengths_at_which_it_wins(queries, keys):
    query, (key, value) = torch.randn(1, 2, queries, 8), torch.randn(2, 1, 2, keys, 8)
    with primcache.record() as recording:
        actual = attention(query, key, value, None, None)
    assert [(event.outcome, event.reason) for event in recording.events] == [("fallback", "slower")]
    assert torch.equal(actual, F.scaled_dot_product_attention(query, key, value))
    with in_onednn():
        actual = attention(query, key, value, None, None)
    assert_attention(actual, query, key, value, None, None)


def test_features_with_gaps_and_a_mask_for_whole_rows_are_staged():
    query, key, value = torch.randn(3, 2, 2, 9, 16)[..., ::2]
    mask = torch.randn(9, 1)
    with in_onednn():
        actual = attention(query, key, value, mask, None)
    torch.testing.assert_close(actual, F.scaled_dot_product_attention(query, key, value, mask))


def test_what_no_kernel_takes_is_counted_and_refused_under_strict():
    tensors = torch.randn(3, 1, 2, 9, 8).double()
    with primcache.record() as recording:
        attention(*tensors, None, None)
    assert [(event.op, event.reason) for event in recording.events] == [("attention", "dtype")]
    with primcache.override(strict=True), pytest.raises(primcache.FallbackError):
        attention(*tensors, None, None)


def test_a_mask_of_the_wrong_shape_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="size"):
        attention(*torch.randn(3, 1, 2, 9, 8), torch.ones(5, 9).bool(), None)


def test_a_query_whose_rows_overlap():
    query, (key, value) = torch.randn(2, 3, 11).unfold(-1, 8, 1), torch.randn(2, 2, 3, 9, 8)
    with in_onednn(), poisoned_results():
        actual = attention(query, key, value, None, None)
    assert_attention(actual, query.contiguous(), key, value, None, None)
