"""Draws the README's chart from the model benchmark's results."""

from pathlib import Path

import matplotlib.pyplot as plt

from bench.models import Result

_OURS, _PEERS = "#1f6feb", "#9aa4af"


def draw(results: dict[str, list[Result]], caption: str, path: Path) -> None:
    plt.switch_backend("svg")
    plt.rcParams.update({"svg.hashsalt": "primcache", "font.size": 9})
    figure, panels = plt.subplots(
        1, len(results), figsize=(15, 3.6), sharex=True, layout="constrained"
    )
    for panel, (workload, rows) in zip(panels, results.items(), strict=True):
        colours = [_OURS if "primcache" in row.engine else _PEERS for row in rows]
        bars = panel.barh(
            [row.engine for row in rows], [row.speedup for row in rows], color=colours
        )
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set_title(workload)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    figure.supxlabel(f"Throughput over float32 eager. {caption}", fontsize=8)
    figure.savefig(path, metadata={"Date": None})
