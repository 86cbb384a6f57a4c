"""The report for a terminal: plain text, the same wherever it is sent."""

from __future__ import annotations

import textwrap
from typing import Any

from primcache.report._analyse.finding import duration
from primcache.report._render.wording import counts, printable

_WIDTH = 96
_FINDINGS_SHOWN = 10
_CAUSES_SHOWN = 8


def render_text(figures: dict[str, Any]) -> str:
    sections = [
        [_wrap(sentence, "", "  ") for sentence in figures["verdict"] + counts(figures)],
        *_findings(figures),
        _causes(figures["primcache"]["causes"] if figures["primcache"] else []),
        [_wrap(f"Note: {note}", "", "  ") for note in figures["notes"]],
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _findings(figures: dict[str, Any]) -> list[list[str]]:
    findings = figures["findings"]
    if not findings:
        return [["No findings."]] if figures["caches"] else []
    sections = []
    for rank, finding in enumerate(findings[:_FINDINGS_SHOWN], 1):
        title = f"{rank}. {finding['kind']}"
        if finding["cost_ms"]:
            title += f", {duration(finding['cost_ms'])}"
        if len(figures["caches"]) > 1:
            title += f" ({finding['cache']})"
        body = [finding["summary"], *(f"At {site}" for site in finding["sites"])]
        body.append(f"Advice: {finding['advice']}")
        sections.append([printable(title), *(_wrap(text, "   ", "   ") for text in body)])
    return [*sections, _more(len(findings) - _FINDINGS_SHOWN)]


def _causes(causes: list[dict[str, Any]]) -> list[str]:
    lines = ["primcache calls that were not hits:"] if causes else []
    for cause in causes[:_CAUSES_SHOWN]:
        line = f"{cause['calls']:,} x {cause['op']}: {cause['outcome']}, {cause['reason']}"
        if cause["detail"]:
            line += f" ({cause['detail']})"
        line += f", {duration(cause['cost_ms'])}"
        if cause["sites"]:
            line += f", at {cause['sites'][0]}"
        lines.append(_wrap(line, "   ", "      "))
    return lines + _more(len(causes) - _CAUSES_SHOWN)


def _more(hidden: int) -> list[str]:
    return [f"... and {hidden:,} more in the JSON and HTML formats."] if hidden > 0 else []


def _wrap(text: str, first_indent: str, indent: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
