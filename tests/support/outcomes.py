from contextlib import contextmanager

import primcache


@contextmanager
def in_onednn(calls=1):
    """Asserts that the block makes this many operator calls, and that oneDNN runs them all."""
    with primcache.override(route="onednn"), primcache.record() as recording:
        yield recording
    assert len(recording.events) == calls, recording.events
    for event in recording.events:
        assert event.outcome != "fallback", event
        assert event.impl, event
        assert "ref" not in event.impl, event
