"""Tells whether a source has its newest line first, from the order in which a library prints."""

from __future__ import annotations

import re

SAMPLE_LINES = 2_000
_STEP = re.compile(r"(?:^|,)(exec|create(?::cache_\w+|:bypass)?),(.*)")
_TIME_CHARACTERS = "0123456789.,e+- "
_HEADER = re.compile(r"(?:v\d+,)?info,(?:primcache|oneDNN|DNNL|Intel\S* MKL-DNN) v")
# A log that was cut at both ends can start with one key's execution, and end with its lookup.
_LEAST_EVIDENCE = 2


def is_reversed(sample: list[str], last: str) -> bool:
    """Takes the text after the marker, of a source's first lines and of its last one.

    A library prints its version before all else, and looks a key up before it executes it.
    """
    if not sample or _HEADER.match(sample[0]):
        return False
    ends: dict[str, list[str]] = {}
    for step in filter(None, map(_STEP.search, sample)):
        ends.setdefault(step[2].rstrip(_TIME_CHARACTERS), [step[1], ""])[1] = step[1]
    forward = sum(first != "exec" and final == "exec" for first, final in ends.values())
    backward = sum(
        _LEAST_EVIDENCE if final == "create:cache_miss" else 1
        for first, final in ends.values()
        if first == "exec" and final != "exec"
    )
    if ends and _HEADER.match(last):
        backward += _LEAST_EVIDENCE
    return backward >= _LEAST_EVIDENCE and backward > 2 * forward
