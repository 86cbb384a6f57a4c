from contextlib import contextmanager

import primcache
from primcache.core import library, native, settings
from primcache.pytorch.tensors import dtype_of

STREAM = "primcache:stream"
ISAS = settings.ISAS[: native.PROCESSOR_ISA + 1]
"""The builds of our own kernels that this processor can run."""


def onednn_runs(dtype):
    return library.runs(dtype_of(dtype))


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


def can_stream():
    """Below AVX2, oneDNN packs no weight in blocks, and runs every product itself."""
    return library.has_avx2()


@contextmanager
def streamed(calls=1):
    """Asserts that this many calls are streamed, and that oneDNN runs the other linears."""
    with primcache.record() as recording:
        yield recording
    names = [event.impl for event in recording.events if event.op == "linear"]
    assert len(names) >= calls, recording.events
    assert all(names), recording.events
    assert names.count(STREAM) == (calls if can_stream() else 0), names
