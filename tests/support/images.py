"""Images in every layout, and what it means for an operator on them to be right."""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.comparison import assert_matches, in_float64
from support.dense import poisoned_results
from support.outcomes import assert_ran_in_onednn, on_route, onednn_runs

import primcache

DTYPES = st.sampled_from([torch.float32] * 4 + [torch.bfloat16, torch.float16])
RANKS = st.integers(1, 3)
CHANNELS = st.sampled_from([1, 2, 3, 4, 8, 16, 19, 70])
SPECIALS = st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=2)


def each(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def images(draw, rank, *, channels=CHANNELS, least=1, may_lack_batch=False, special=True):
    """With their channels first or last, and with gaps or without."""
    sizes = *draw(each(rank - 1, least, least + 6)), draw(st.integers(least, least + 40))
    shape = draw(st.integers(1, 2)), draw(channels), *sizes
    step, generator = draw(st.sampled_from([1, 1, 1, 2])), torch.Generator().manual_seed(sum(shape))
    whole = torch.randn(*shape[:-1], shape[-1] * step, generator=generator).to(draw(DTYPES))
    if draw(st.booleans()):
        whole = whole.movedim(1, -1).contiguous().movedim(-1, 1)
    batch = whole[..., ::step]
    for value in draw(SPECIALS) if special else ():
        batch[tuple(draw(st.integers(0, size - 1)) for size in shape)] = value
    return batch[0] if may_lack_batch and draw(st.integers(0, 3)) == 3 else batch


def check(name, kernel, route, *arguments, atol=None, onednn_may_refuse=False, **options):
    """Asserts torch's answer from the route's kernel, or else torch's exception."""
    by_torch, ours = getattr(F, name), getattr(primcache, name)
    try:
        eager = by_torch(*arguments, **options)
    except (RuntimeError, ValueError) as refusal:
        try:
            ours(*arguments, **options)
        except type(refusal):
            return
        raise AssertionError(f"torch refuses this call: {refusal}") from None
    with on_route(route), primcache.record() as recording, poisoned_results():
        actual = ours(*arguments, **options)
    (event,) = recording.events
    if route != "onednn":
        assert event.impl == f"primcache:{kernel}", event
    elif onednn_runs(eager.dtype) and not (onednn_may_refuse and event.outcome == "fallback"):
        assert_ran_in_onednn(event)
    exact = by_torch(*map(in_float64, arguments), **options)
    if atol == 0:
        assert_matches(actual, eager, rtol=0, atol=0)
    else:
        assert_matches(actual, eager, exact, atol=atol)
