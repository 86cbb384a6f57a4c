"""Sums up what `bench.models` last measured for each model, and draws the README's chart."""

import json
import statistics
from pathlib import Path

from bench import chart
from bench.engines import COMPILED, OPTIMIZED
from bench.harness import machine, print_table
from bench.models import PEERS, RESULTS, WORKLOADS, Result


def _row(results: list[Result]) -> list[float | None]:
    speedups = {result.engine: result.speedup for result in results}
    over_peers = next((it.over_peers for it in results if it.engine == COMPILED), None)
    return [*map(speedups.get, (OPTIMIZED, COMPILED, *PEERS)), over_peers]


def main() -> None:
    results = {
        name: [Result(*row) for row in json.loads(path.read_text())]
        for name in WORKLOADS
        if (path := RESULTS / f"{name}.json").exists()
    }
    rows = {name: _row(each) for name, each in results.items()}
    columns = list(zip(*rows.values(), strict=True))
    for title, combine in (("geometric mean", statistics.geometric_mean), ("least", min)):
        rows[title] = [None if None in column else combine(column) for column in columns]
    header = ["model", OPTIMIZED, COMPILED, *PEERS, f"{COMPILED}, over the faster peer"]
    print_table("Speed-up over eager", header, ([name, *row] for name, row in rows.items()))
    chart.draw(results, machine(), Path(__file__).parents[1] / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
