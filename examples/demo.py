"""Attention-shaped softmax on fixed, in-place and ever-changing shapes, beside eager."""

import statistics
import time
from collections import Counter

import torch

import primcache

HEADS = 12


def milliseconds(function, scores):
    start = time.perf_counter()
    function(scores, -1)
    return (time.perf_counter() - start) * 1e3


def show(title, function, lengths):
    ours, eager = [], []
    with primcache.record() as recording:
        for length in lengths:
            scores = torch.randn(1, HEADS, length, length)
            expected = torch.softmax(scores, -1)
            eager.append(milliseconds(torch.softmax, scores))
            start = time.perf_counter()
            actual = function(scores, -1)
            ours.append((time.perf_counter() - start) * 1e3)
            torch.testing.assert_close(actual, expected)

    kernels = ", ".join(sorted({event.impl or "torch" for event in recording.events}))
    print(f"\n{title}: {len(lengths)} calls on {kernels}, all equal to eager")
    print(
        f"  median {statistics.median(ours):.3f} ms while recording, "
        f"eager {statistics.median(eager):.3f} ms"
    )
    outcomes = Counter((event.outcome, event.reason) for event in recording.events)
    latest = {(event.outcome, event.reason): event.detail for event in recording.events}
    for (outcome, reason), count in outcomes.items():
        why = f":{reason}  ({latest[outcome, reason]})" if reason else ""
        print(f"  {count:4} x {outcome}{why}")


show("Fixed shape", primcache.softmax, [256] * 100)
show("In place", primcache.softmax_, [256] * 100)
show("Ever-changing shapes", primcache.softmax, range(150, 250))
print(f"\n{primcache.stats()}")
