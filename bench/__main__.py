"""Reproduces every figure in the docs, and draws the README's chart."""

import subprocess
import sys

SECTIONS = (
    *("operators", "dense", "attention", "cache", "memory", "weight_check", "precision"),
    *("log_reading", "decoding", "serving", "models", "summary"),
    "models --mkl-as-on-intel --brief --models MiniLM ResNet-50 distilgpt2",
)

if __name__ == "__main__":
    # A process each, so that none inherits another's caches or heap.
    commands = ([sys.executable, "-m", *f"bench.{section}".split()] for section in SECTIONS)
    statuses = [subprocess.run(command, check=False).returncode for command in commands]
    sys.exit(any(statuses))
