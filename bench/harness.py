"""Interleaved timing, and the tables that the docs quote."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

ROUNDS = 15
TURN_SECONDS = 0.003
PASSES = 5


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


def over_passes(measure: Callable[[], Iterable[Sequence[Any]]]) -> list[list[Any]]:
    """Each cell's median over several passes through a table.

    Where the tensors land in memory, and what the machine's other guests do, last for seconds.
    """
    passes = [list(measure()) for _ in range(PASSES)]
    return [
        [statistics.median_low(cells) for cells in zip(*rows, strict=True)]
        for rows in zip(*passes, strict=True)
    ]


def rounds_for(seconds: float) -> Iterator[None]:
    """As many rounds as fit, and at least three unless there is no time at all."""
    start, done = time.perf_counter(), 0
    while done < (3 if seconds else 1) or (time.perf_counter() - start) * (1 + 1 / done) < seconds:
        yield
        done += 1


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    """Taken round by round, so that both sides have seen the same noise."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {
        name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)
    }
    if "model name" not in facts:
        return platform.processor()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def our_instructions() -> str:
    from primcache.kernels import routing

    return " ".join([routing.isa(), *sorted(routing.features() & {"VNNI", "AVX512-BF16", "AMX"})])


def machine() -> str:
    import torch

    from primcache.core import library

    onednn = library.loaded()
    if onednn is None:
        raise SystemExit("expected a usable oneDNN, got none: only fallbacks would be timed")
    build = f"oneDNN {onednn.version} ({onednn.isa})"
    software = f"torch {torch.__version__}, {build}, our kernels for {our_instructions()}"
    return f"{processor()}, {torch.get_num_threads()} threads, {software}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints Markdown, a row at a time as each is measured."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(map(_spelled, row)), "|", flush=True)


def _spelled(cell: object) -> str:
    return "" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell)
