"""Draws the README's chart from the model benchmark's results."""

from pathlib import Path

import matplotlib.pyplot as plt

from bench.models import Result

_OURS, _PEERS = "#1f6feb", "#9aa4af"
_COLUMNS = {
    "speedup": ("throughput over eager, and accuracy", "{:.2f}"),
    "first_result_seconds": ("first result, s", "{:.1f}"),
    "peak_megabytes": ("peak memory, MB", "{:.0f}"),
    "unseen_99th_ms": ("new shapes: p99, ms", "{:.0f}"),
}


def draw(results: dict[str, list[Result]], caption: str, path: Path) -> None:
    """A row of panels for each workload that has new shapes."""
    results = {name: rows for name, rows in results.items() if rows[0].unseen_99th_ms}
    plt.switch_backend("svg")
    plt.rcParams.update({"svg.hashsalt": "primcache", "svg.fonttype": "none", "font.size": 9})
    heights = [len(rows) for rows in results.values()]
    figure, grid = plt.subplots(
        len(results),
        len(_COLUMNS),
        figsize=(13, 0.24 * sum(heights) + 1.5),
        sharey="row",
        squeeze=False,
        layout="constrained",
        height_ratios=heights,
        width_ratios=[2.2, 1, 1, 1.3],
    )
    for panels, (workload, rows) in zip(grid, results.items(), strict=True):
        colours = [_OURS if "primcache" in row.engine else _PEERS for row in rows]
        for panel, (column, (title, form)) in zip(panels, _COLUMNS.items(), strict=True):
            values = [getattr(row, column) or 0 for row in rows]
            labels = [form.format(value) if value else "" for value in values]
            if column == "speedup":
                title = f"{workload}: {title}"
                labels = [f"{it}, {row.accuracy}" for it, row in zip(labels, rows, strict=True)]
            bars = panel.barh([row.engine for row in rows], values, color=colours)
            panel.bar_label(bars, labels, padding=3)
            panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
            panel.margins(x=0.6 if column == "speedup" else 0.3, y=0.01)
            panel.set_xticks([])
            panel.spines[["top", "right", "bottom"]].set_visible(False)
        panels[0].invert_yaxis()
    figure.supxlabel(caption, fontsize=8)
    figure.savefig(path, metadata={"Date": None})
