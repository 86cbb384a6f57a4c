from contextlib import contextmanager

import pytest

import primcache
from primcache.core import library, native, settings
from primcache.kernels import routing
from primcache.pytorch.tensors import dtype_of

ISAS = settings.ISAS[: native.features(None).isa + 1]
"""The builds of our own kernels that this processor can run."""


def onednn_runs(dtype):
    return library.runs(dtype_of(dtype))


def onednn_has_avx2():
    return library.loaded().isa not in ("sse41", "avx")


def assert_ran_in_onednn(event):
    assert event.outcome != "fallback", event
    assert event.impl, event
    assert not event.impl.startswith("primcache:"), event
    assert "ref" not in event.impl, event


@contextmanager
def in_onednn(calls=1):
    """Asserts that the block makes this many operator calls, and that oneDNN runs them all."""
    with primcache.override(route="onednn"), primcache.record() as recording:
        yield recording
    assert len(recording.events) == calls, recording.events
    for event in recording.events:
        assert_ran_in_onednn(event)


@contextmanager
def in_our_kernel(name, calls=1):
    """Asserts that the block makes this many operator calls, and that one kernel runs them all."""
    with primcache.record() as recording:
        yield recording
    assert [event.impl for event in recording.events] == [f"primcache:{name}"] * calls


@contextmanager
def on_route(route):
    """A value of ``route``, or one of `ISAS` for the default route on that build."""
    before = settings.process.max_isa
    primcache.configure(max_isa=route if route in ISAS else before)
    try:
        with primcache.override(route="onednn" if route == "onednn" else "fastest"):
            yield
    finally:
        primcache.configure(max_isa=before)


@contextmanager
def with_features(*features):
    """Routes calls as on a processor that has just these. The kernels need them to be there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routing, "features", lambda: frozenset(features))
        primcache.clear()
        yield
    primcache.clear()
