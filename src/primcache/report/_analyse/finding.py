"""The record of one thing worth changing, and the wording of its figures."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

KINDS = (
    "dynamic-shape",
    "thrashing",
    "repeated-builds",
    "reference-kernel",
    "weight-reorders",
    "plain-weights",
    "reorders",
    "fallback",
    "changing-key",
    "cache-disabled",
    "inplace-bypass",
    "dynamic-bypass",
    "repacking",
    "repairs",
    "building",
    "omitted-calls",
    "no-cache-lines",
)
_SITES_SHOWN = 3


@dataclass(frozen=True)
class Finding:
    kind: str
    primitive: str
    summary: str
    advice: str
    cost_ms: float
    sites: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    """Figures that belong to this kind, for machines."""


def leading_sites(sites: Iterable[str]) -> list[str]:
    """The first few distinct call sites."""
    return list(dict.fromkeys(filter(None, sites)))[:_SITES_SHOWN]


def duration(ms: float) -> str:
    if ms >= 10_000:
        return f"{ms / 1000:,.1f} s"
    return f"{ms:,.0f} ms" if ms >= 100 else f"{ms:.1f} ms" if ms >= 1 else f"{ms:.2g} ms"


def share(part: float, whole: float) -> str:
    fraction = part / whole if whole else 0.0
    return "under 1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
