"""Reproduces every figure in the docs, and draws the README's chart."""

import subprocess
import sys
from pathlib import Path

from bench import chart, models
from bench.harness import machine

if __name__ == "__main__":
    # A process each, so that none inherits another's caches or heap.
    statuses = [
        subprocess.run([sys.executable, "-m", f"bench.{name}"], check=False).returncode
        for name in (
            "operators",
            "dense",
            "attention",
            "cache",
            "memory",
            "weight_check",
            "precision",
            "decoding",
            "log_reading",
        )
    ]
    chart.draw(models.main([]), machine(), Path(__file__).parents[1] / "docs" / "speed.svg")
    ours = "primcache.optimize", "primcache backend"
    models.main(["--mkl-as-on-intel", "--brief", "--engines", *ours])
    sys.exit(any(statuses))
