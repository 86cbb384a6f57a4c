"""Interleaved timing, and the tables that the docs quote."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

ROUNDS = 31
TURN_SECONDS = 0.003


def seconds_per_call(*functions: Callable[[], object], rounds: int = ROUNDS) -> list[float]:
    """The median time of each function, over rounds in which they take turns."""
    repeats = []
    for function in functions:
        for _ in range(3):
            once = _turn(function, 1)
        repeats.append(max(1, int(TURN_SECONDS / once)))
    samples: list[list[float]] = [[] for _ in functions]
    turns = list(zip(functions, repeats, samples, strict=True))
    for _ in range(rounds):
        for function, count, times in turns:
            times.append(_turn(function, count))
        turns.reverse()  # so that none always runs on the caches that another left
    return [statistics.median(times) for times in samples]


def _turn(function: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        function()
    return (time.perf_counter() - start) / count


def speedup(ours: Callable[[], object], peer: Callable[[], object]) -> float:
    """The peer's time over ours: above 1, ours is faster."""
    our_time, peer_time = seconds_per_call(ours, peer)
    return peer_time / our_time


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor())


def machine() -> str:
    import torch

    from primcache.runtime import library

    onednn = library.loaded()
    build = f"oneDNN {onednn.version} ({onednn.isa})" if onednn else "no oneDNN"
    return f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {build}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, a row at a time as each is measured."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("|", " | ".join(cells), "|", flush=True)
