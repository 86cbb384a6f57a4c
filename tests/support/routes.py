"""Which kernels a model's layers run on under default settings."""

from contextlib import contextmanager

from support.outcomes import assert_ran_in_onednn

import primcache
from primcache.kernels import routing


def has(feature):
    return feature in routing.features()


def int8_kernel():
    return "primcache:int8-onednn" if has("AMX") else "primcache:int8"


def _is_packed_linear(event):
    return event.op == "linear" and "packed" in event.operands


def assert_default_kernel(event):
    """A float32 model's call ran on the kernel that this processor gives it by default."""
    assert event.outcome != "fallback", event
    assert event.impl, event
    if _is_packed_linear(event) and has("AVX2"):
        assert event.impl == "primcache:product", event
    elif _is_packed_linear(event):
        assert_ran_in_onednn(event)


@contextmanager
def on_default_kernels(calls=None, *, linears=None):
    """Asserts that nothing falls back, and that each packed linear layer has its default kernel.

    `calls` counts all operator calls, of which there must otherwise be some. `linears` counts the
    linear layers that have a packed weight.
    """
    with primcache.record() as recording:
        yield recording
    operators = [event.op for event in recording.events]
    assert operators if calls is None else len(operators) == calls, operators
    for event in recording.events:
        assert_default_kernel(event)
    if linears is not None:
        assert sum(map(_is_packed_linear, recording.events)) == linears, operators
