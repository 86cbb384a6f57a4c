"""Wording that the text and the page share."""

from __future__ import annotations

from typing import Any

from primcache.observe import text as safely
from primcache.report._analyse.finding import counted

_LONGEST_SENTENCE = 600


def printable(text: str) -> str:
    """`text` with escapes for what could steer a terminal or reorder the writing; cut if huge."""
    if len(text) > _LONGEST_SENTENCE:
        text = text[:_LONGEST_SENTENCE] + "..."
    return safely.printable(text)


def counts(figures: dict[str, Any]) -> list[str]:
    """One line of totals for each layer that has lines."""
    lines = []
    for name, layer in (("primcache", figures["primcache"]), ("oneDNN", figures["onednn"])):
        if layer is None:
            continue
        parts = [
            counted(layer["hits"], "hit"),
            f"{counted(layer['misses'], 'miss', 'misses')} ({layer['repeated_misses']:,} repeated)",
        ]
        parts += (
            counted(layer[field], singular, field.replace("_", " "))
            for field, singular in (
                ("partial_hits", "partial hit"),
                ("bypasses", "bypass"),
                ("fallbacks", "fallback"),
                ("repairs", "repair"),
                ("evictions", "eviction"),
                ("executions", "execution"),
            )
            if layer.get(field)
        )
        where = f" in {layer['processes']:,} processes" if layer["processes"] > 1 else ""
        lines.append(f"{name}: {', '.join(parts)}{where}")
    return lines
