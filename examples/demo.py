"""Attention-shaped softmax on fixed, in-place and ever-changing shapes, beside eager."""

import statistics
import time
from collections import Counter

import torch

import primcache

HEADS = 12


def median_milliseconds(function, inputs):
    times = []
    for scores in inputs:
        start = time.perf_counter()
        function(scores, -1)
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times)


def show(title, function, lengths):
    buffer = torch.randn(HEADS * max(lengths) ** 2)
    inputs = [buffer[: HEADS * length**2].view(1, HEADS, length, length) for length in lengths]
    primcache.clear()
    with primcache.record() as recording:
        for scores in inputs:
            expected = torch.softmax(scores.normal_(), -1)
            torch.testing.assert_close(function(scores, -1), expected)

    # Timed apart from the checks, and with every shape new again, to oneDNN's own cache too.
    primcache.clear()
    primcache.configure(onednn_capacity=0)
    primcache.configure(onednn_capacity=None)
    ours, eager = (median_milliseconds(each, inputs) for each in (function, torch.softmax))

    kernels = ", ".join(sorted({event.impl or "torch" for event in recording.events}))
    print(f"\n{title}: {len(lengths)} calls on {kernels}, all equal to eager")
    print(f"  median {ours:.3f} ms, eager {eager:.3f} ms")
    outcomes = Counter((event.outcome, event.reason) for event in recording.events)
    latest = {(event.outcome, event.reason): event.detail for event in recording.events}
    for (outcome, reason), count in outcomes.items():
        why = f":{reason}  ({latest[outcome, reason]})" if reason else ""
        print(f"  {count:4} x {outcome}{why}")


show("Fixed shape", primcache.softmax, [256] * 100)
show("In place", primcache.softmax_, [256] * 100)
show("Ever-changing shapes", primcache.softmax, range(150, 250))
