"""Every text model type that transformers can build small gives eager's answer, however taken."""

import copy
import functools

import pytest
import torch
from support import architectures
from support.architectures import batch_for
from support.routes import assert_default_kernel
from support.small_models import assert_same
from torch import nn

import primcache

SHORT = (
    *("bert", "modernbert", "deberta-v2", "t5", "bart", "gpt2"),
    *("gpt_neo", "bloom", "llama", "gemma2", "gpt_oss", "mamba"),
)
KINDS = [
    pytest.param(kind, marks=[] if kind in SHORT else [pytest.mark.long])
    for kind in sorted(architectures.CLASSES)
]
BATCHES = ((9,), "right"), ((9, 4, 7), "right"), ((9, 4, 7), "left")
"""Without padding, a model may leave out its mask."""

CANNOT_SKIP = {
    **dict.fromkeys(("funnel", "yoso", "kolibri1_1"), "depend on its padding"),
    **dict.fromkeys(("fnet", "xlstm"), "no such model takes an attention_mask"),
    **dict.fromkeys(("gemma4", "gemma4_unified", "perceiver", "rwkv"), "never gives"),
}
"""The words of each refusal, but for those of a model with one of `MIXING`."""
AS_SDPA = ("kolibri1_1",)
"""With padding, transformers' own "eager" disagrees on these with "sdpa", its default."""
MIXING = nn.Conv1d | nn.Conv2d | nn.Conv3d
NOTHING_TO_SKIP = "fsmt", "xlnet", "led", "longformer", "pegasus_x", "ibert"
"""Their layers get length by batch, or a length that the model has padded, or are no ``Linear``."""


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    try:
        eager(request.param)
    except Exception as error:
        if request.param in SHORT:
            raise
        pytest.skip(f"transformers alone can't build it small, or run it on tokens: {error!r:.200}")
    return request.param


def results_of(model):
    """At the kept positions, where there is a result for each."""
    results = []
    for lengths, side in BATCHES:
        batch = batch_for(model, lengths, side)
        result, kept = model(**batch)[0], batch["attention_mask"].bool()
        results.append(result[kept] if result.shape[:2] == kept.shape else result)
    return results


@functools.lru_cache(maxsize=1)
@torch.no_grad()
def eager(kind):
    results = results_of(architectures.build(kind, "eager"))
    assert all(each.isfinite().all() and each.any() for each in results)
    return results


def answer_of(kind):
    if kind not in AS_SDPA:
        return eager(kind)
    results = results_of(built(kind, "sdpa"))
    assert_same(results[0], eager(kind)[0])
    assert (torch.cat(results) - torch.cat(eager(kind))).abs().max() > 0.01
    return results


@functools.lru_cache(maxsize=2)
def built(kind, attention):
    return architectures.build(kind, attention)


def usual(kind):
    """As a user gets it, unless transformers refuses its own default, as for soft capping."""
    model = copy.deepcopy(built(kind, None))
    try:
        model(**batch_for(model))
    except ValueError:
        return architectures.build(kind, "eager")
    return model


def events_for_eagers_answer(kind, model):
    with primcache.record() as recording:
        for actual, expected in zip(results_of(model), answer_of(kind), strict=True):
            assert_same(actual, expected)
    return recording.events


def assert_multiplies(events):
    products = [it for it in events if it.op == "linear" and it.reason != "empty"]
    assert products
    for event in products:
        assert_default_kernel(event)


def test_optimised(kind):
    assert_multiplies(events_for_eagers_answer(kind, primcache.optimize(usual(kind))))


def test_by_name_and_then_optimised(kind):
    def attentions(events):
        return [it.impl for it in events if it.op == "scaled_dot_product_attention"]

    model = copy.deepcopy(built(kind, "primcache"))
    by_name = events_for_eagers_answer(kind, model)
    both = events_for_eagers_answer(kind, primcache.optimize(model))
    assert_multiplies(both)
    assert attentions(both) == attentions(by_name)
    assert attentions(both) or kind not in ("bert", "bart", "gpt2", "llama")


def test_with_padding_skipped(kind):
    model = usual(kind)
    convolves = any(isinstance(module, MIXING) for module in model.modules())
    if reason := "one with a " if convolves else CANNOT_SKIP.get(kind):
        with pytest.raises(ValueError, match=f"skip_padding: expected .*, got .*{reason}"):
            primcache.optimize(model, skip_padding=True)
        return
    events = events_for_eagers_answer(kind, primcache.optimize(model, skip_padding=True))
    assert_multiplies(events)
    # A batch of 3 by 9 keeps 20 positions, and up to 2 more at the ends of its sequences.
    skips = any(f"input:float32:1x{rows}x" in it.operands for it in events for rows in (20, 22))
    assert skips == (kind not in NOTHING_TO_SKIP)
