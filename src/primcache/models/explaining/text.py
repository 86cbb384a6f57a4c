"""The text of `explain`: a row for each kind of layer and what became of it, on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from primcache.models.explaining.compiled import Compilation
from primcache.observe.text import printable

_MOST_ROWS, _MOST_BREAKS, _MOST_OPERATORS = 15, 4, 8
_NAMES_WIDTH = 40


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    taken: bool
    reason: str
    """Why it was left, or what there is to know about a layer that was taken."""
    precision: str | None
    """Of its products, be it asked for or autocast's; None for its weight's own dtype."""
    nbytes: int
    """Of its weight in kernels' formats, so far."""


def table(layers: Iterable[tuple[LayerReport, str]]) -> list[str]:
    """Takes each layer with the name of the dtype that it computes in."""
    groups: dict[tuple[str, bool, str, str], list[LayerReport]] = {}
    for layer, dtype in layers:
        groups.setdefault((layer.kind, layer.taken, dtype, layer.reason), []).append(layer)
    # The rows that matter most are kept: those with packed weights, and then the commonest.
    ranked = sorted(groups, key=lambda key: (-_bytes(groups[key]), -len(groups[key])))
    shown, hidden = ranked[:_MOST_ROWS], [it for key in ranked[_MOST_ROWS:] for it in groups[key]]
    kinds = [kind for kind, *_ in shown]
    rows = []
    for key in sorted(shown, key=lambda key: kinds.index(key[0])):
        (kind, is_taken, dtype, reason), group = key, groups[key]
        packed = f"{_bytes(group):,} bytes packed" if _bytes(group) else ""
        note = f"{'; '.join(filter(None, (packed, reason)))} ({_names(group)})".lstrip()
        rows.append(
            (
                str(len(group)),
                printable(kind),
                "taken" if is_taken else "left",
                dtype,
                printable(note),
            )
        )
    widths = [max((len(row[column]) for row in rows), default=0) for column in range(4)]
    lines = [
        "  ".join([count.rjust(widths[0]), *filter(None, map(str.ljust, cells, widths[1:])), note])
        for count, *cells, note in rows
    ]
    if hidden:
        lines.append(f"and {len(hidden)} more, {sum(it.taken for it in hidden)} taken: see .layers")
    return lines


def uncaptured(compilation: Compilation) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in compilation.uncaptured.items():
        names.setdefault(reason, []).append(name)
    return [
        printable(f"not captured: {first}{f' and {len(rest)} more' if rest else ''}: {reason}")
        for reason, (first, *rest) in names.items()
    ]


def graphs(compilation: Compilation) -> list[str]:
    if not compilation.graphs:
        if compilation.has_blocks and not compilation.uncaptured:
            return ["compiles at its first call"]
        advice = (
            'compiled, but no graph has run: call it first, with backend="primcache". '
            "Dynamo skips a model with an LSTM or a GRU, which optimize takes"
        )
        return [advice] if compilation.wrapped else []
    ours, torchs = compilation.operators()
    count, breaks = len(set(compilation.graphs)), list(compilation.breaks().items())
    lines = [
        f"compiled: {_counted(count, 'graph')}, {_counted(len(breaks), 'break')}",
        f"  in primcache: {_tally(ours)}",
        f"  with torch: {_tally(torchs)}",
        *(f"  break at {site}: {reason}" for site, reason in breaks[:_MOST_BREAKS]),
    ]
    if breaks[_MOST_BREAKS:]:
        lines.append(f"  and {len(breaks) - _MOST_BREAKS} more: TORCH_LOGS=graph_breaks lists all")
    return list(map(printable, lines))


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _bytes(group: Sequence[LayerReport]) -> int:
    return sum(layer.nbytes for layer in group)


def _names(group: Sequence[LayerReport]) -> str:
    """Layers that differ only in a number share a pattern."""
    patterns: dict[str, list[str]] = {}
    for layer in group:
        pattern = ".".join("*" if part.isdigit() else part for part in layer.name.split("."))
        patterns.setdefault(layer.name if pattern == "*" else pattern, []).append(layer.name)
    names = [names[0] if len(names) == 1 else pattern for pattern, names in patterns.items()]
    shown = names if len(names) == 1 or len(", ".join(names)) < _NAMES_WIDTH else [names[0], "..."]
    return ", ".join(shown)


def _tally(counts: Counter[str]) -> str:
    commonest = counts.most_common(_MOST_OPERATORS)
    parts = [f"{count} {name}" for name, count in commonest]
    if rest := counts.total() - sum(count for _, count in commonest):
        parts.append(f"{rest} more")
    return ", ".join(parts) or "nothing"
