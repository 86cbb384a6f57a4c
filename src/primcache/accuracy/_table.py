"""A result's dictionary as plain text, the same wherever it is sent."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from primcache.observe.text import printable

_ROWS_SHOWN = 12
_FAILURES_EXPLAINED = 5
_HEADINGS = {
    "fp64": {
        "rms_error": "rms error",
        "rms_eager_error": "eager's",
        "rms_allowed": "allowed",
        "max_error": "max error",
        "max_eager_error": "eager's",
        "max_allowed": "allowed",
    },
    "cosine": {"cosine": "cosine", "norm_ratio": "norm ratio", "max_error": "max error"},
}
_FOR_LOGITS = {"kl_divergence": "KL", "top1_agreement": "top-1"}


def render(result: dict[str, Any]) -> str:
    remarks = [f"{each['name']}: {each['message']}" for each in result["failures"]]
    del remarks[_FAILURES_EXPLAINED:]
    if result["embeddings"]:
        remarks.append(_embeddings(result["embeddings"]["figures"]))
    if result["first_module"]:
        remarks.append(f"First module whose output went wrong: {result['first_module']}")
    if costs := result["costliest_layers"]:
        named = ", ".join(f"{each['name']} ({each['share']:.0%})" for each in costs)
        remarks.append(f"Layers that lose the most, with their share; exclude= keeps one: {named}")
    remarks += (
        f"Tolerance not needed: {each['name']} ({each['reason']})"
        for each in result["unneeded_tolerances"]
    )
    remarks += (f"Note: {note}" for note in result["notes"])
    verdict, closing = ("\n".join(map(printable, it)) for it in (_verdict(result), remarks))
    return "\n\n".join(filter(None, (verdict, _table(result), closing)))


def _embeddings(figures: dict[str, Any]) -> str:
    text = f"Embeddings of {figures['texts']:,} texts: worst cosine {figures['cosine']:.6f}"
    if count := figures.get("neighbours"):
        kept = figures["neighbours_kept"] * count
        text += f"; on average {kept:.2f} of each text's {count} nearest neighbours are kept"
    return text


def _verdict(result: dict[str, Any]) -> list[str]:
    status, total = result["status"], len(result["comparisons"])
    failed = sum(bool(each["rule"]) for each in result["comparisons"])
    if result["error"]:
        return [f"{status}: {result['error']}"]
    if status == "nondeterministic":
        return [
            f"{status}: two eager runs with the same seed differ in {failed} of {total} tensors"
        ]
    against = "float64" if result["method"] == "fp64" else "eager, by cosine similarity and norm"
    if result["precision"]:
        against = f"eager, by the measures for {result['precision']}"
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in result["fallbacks"].items())
    lines = [
        f"{status}: {total - failed} of {total} tensors pass against {against}",
        f"calls in primcache: {result['onednn_calls']:,}; fallbacks: {reasons or 'none'}",
    ]
    if options := [f"{name}={value!r}" for name, value in result["options"].items()]:
        lines.append(f"options: {', '.join(options)}")
    if result["method_reason"]:
        lines.append(f"no float64 run: {result['method_reason']}")
    return lines


def _table(result: dict[str, Any]) -> str:
    passes = [each for each in result["comparisons"] if not each["rule"]]
    rows = [each for each in result["comparisons"] if each["rule"]]
    rows += sorted(passes, key=lambda row: share_of_limit(row["figures"]), reverse=True)
    if not rows:
        return ""
    headings = {} if result["status"] == "nondeterministic" else _HEADINGS[result["method"]]
    if any("kl_divergence" in row["figures"] for row in rows):
        headings = headings | _FOR_LOGITS
    columns = (Column(heading, justify="right") for heading in headings.values())
    table = Table("tensor", "verdict", *columns, box=None, pad_edge=False)
    for row in rows[:_ROWS_SHOWN]:
        verdict = f"FAIL {row['rule']}" if row["rule"] else "pass"
        cells = (_cell(key, row["figures"].get(key)) for key in headings)
        verdict += " (override)" if row["tolerance"] else ""
        table.add_row(printable(row["name"]), verdict, *cells)
    text = io.StringIO()
    plain: dict[str, Any] = {"markup": False, "emoji": False, "force_jupyter": False}
    Console(file=text, width=1000, color_system=None, **plain).print(table)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    if len(rows) > _ROWS_SHOWN:
        lines.append(f"... and {len(rows) - _ROWS_SHOWN:,} more in the JSON.")
    return "\n".join(lines)


def _cell(key: str, figure: float | None) -> str:
    if figure is None:
        return "-"
    return f"{figure:.6f}" if key in ("cosine", "norm_ratio", "top1_agreement") else f"{figure:.2e}"


def share_of_limit(measured: Mapping[str, float | None]) -> float:
    """How close a tensor came to failing, to rank it among others."""
    figures = {key: value or 0.0 for key, value in measured.items()}
    if "kl_divergence" in figures:
        return math.inf  # logits matter most, and their cosine says little
    shares = (
        figures[f"{rule}_error"] / figures[f"{rule}_allowed"]
        for rule in ("rms", "max")
        if figures.get(f"{rule}_allowed")
    )
    return float(max(shares, default=1 - figures.get("cosine", 1)))
