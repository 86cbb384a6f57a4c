"""Pieces that every kind of verbose line shares."""

from __future__ import annotations

import re

MARKERS = ("onednn_verbose,", "dnnl_verbose,", "mkldnn_verbose,", "primcache_verbose,")
MARKER = re.compile("|".join(MARKERS))

_LONGEST_MS = 1e12
# A logger may close a quote or add a suffix after the time.
_LEADING_NUMBER = re.compile(r"\s*(\d+(?:\.\d*)?(?:e[-+]?\d+)?)(?![\w.])", re.ASCII | re.IGNORECASE)


class UnreadableLineError(Exception):
    """A line has a marker but not the fields that should follow it."""


def milliseconds(field: str) -> float | None:
    """The duration that `field` starts with, or None if it holds no plausible one."""
    try:
        value = float(field)
    except ValueError:
        match = _LEADING_NUMBER.match(field)
        if match is None:
            return None
        value = float(match[1])
    return value if 0 <= value < _LONGEST_MS else None


def is_decimal_comma(whole: str, fraction: str) -> bool:
    """Whether two neighbouring fields can be one number that a locale wrote with a comma."""
    return whole.isdigit() and fraction[:1].isdigit() and "." not in fraction
