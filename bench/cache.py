"""What does the cache gain, what does each bypass cost, and do costs stay flat as things grow?"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import primcache
from bench.harness import machine, print_table, seconds_per_call

DEFAULTS: dict[str, Any] = {"capacity": 1024, "onednn_capacity": None, "bypass_dynamic": "auto"}
_new_sizes = itertools.count(1)


def _interleaved(cases: dict[str, tuple[dict[str, Any], Callable[[], object], int]]) -> list[float]:
    """Microseconds for a call of each function, under its settings, after that many to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(9):
        for name, (settings, function, warm_up) in cases.items():
            primcache.configure(**DEFAULTS | settings)
            primcache.clear()
            for _ in range(warm_up):
                function()
            count = max(200, warm_up)
            start = time.perf_counter()
            for _ in range(count):
                function()
            samples[name].append((time.perf_counter() - start) / count * 1e6)
    primcache.configure(**DEFAULTS)
    return [statistics.median(times) for times in samples.values()]


def _cycle(function: Callable[..., object], count: int) -> Callable[[], object]:
    data = torch.randn(8 * 4096)
    shapes = ((1 + index // 128, 16 + index % 128) for index in range(count))
    inputs = itertools.cycle([data[: rows * size].view(rows, size) for rows, size in shapes])
    return lambda: function(next(inputs), -1)


def _outcomes() -> Iterator[tuple[str, float, float]]:
    data = torch.randn(8 * 4096)

    def never_repeating() -> object:
        rows, size = divmod(next(_new_sizes), 512)
        return primcache.softmax(data[: (rows + 1) * (size + 16)].view(rows + 1, -1))

    few, many = _cycle(primcache.softmax, 8), _cycle(primcache.softmax, 100)
    cases: dict[str, tuple[dict[str, Any], Callable[[], object], int]] = {
        "eager": ({}, _cycle(torch.softmax, 8), 16),
        "hit": ({}, few, 16),
        "bypass:inplace, a recent shape": ({}, _cycle(primcache.softmax_, 8), 16),
        "bypass:inplace, 100 shapes in turn": ({}, _cycle(primcache.softmax_, 100), 100),
        "bypass:dynamic, a recent shape": ({"bypass_dynamic": "always"}, few, 16),
        "bypass:dynamic, 100 shapes in turn": ({"bypass_dynamic": "always"}, many, 100),
        "bypass:dynamic, a shape never seen": ({}, never_repeating, 40),
        "bypass:disabled (capacity 0)": ({"capacity": 0}, few, 16),
        "the same, and oneDNN's cache off": ({"capacity": 0, "onednn_capacity": 0}, few, 16),
    }
    times = _interleaved(cases)
    for name, microseconds in zip(cases, times, strict=True):
        yield name, microseconds, microseconds / times[1]


def _entries() -> Iterator[tuple[int, float]]:
    """The same 100 shapes hit, in an LRU that holds them alone or among many more."""
    counts = (100, 1000, 10000)
    hot = _cycle(primcache.softmax, counts[0])
    samples: dict[int, list[float]] = {count: [] for count in counts}
    primcache.configure(capacity=counts[-1], bypass_dynamic="never")
    for _ in range(3):
        primcache.clear()
        for count in counts:
            fill = _cycle(primcache.softmax, count)
            for _ in range(count):
                fill()
            ours, eager = seconds_per_call(hot, _cycle(torch.softmax, counts[0]))
            samples[count].append(ours / eager)
    primcache.configure(**DEFAULTS)
    for count, ratios in samples.items():
        yield count, statistics.median(ratios)


def _sizes() -> Iterator[tuple[str, float, float]]:
    for rows in (400, 4000):
        scores = torch.randn(rows, 512)
        calls = (partial(each.softmax, scores, -1) for each in (primcache, torch))
        ours, eager = (seconds / scores.numel() * 1e9 for seconds in seconds_per_call(*calls))
        yield f"{scores.numel():,}", ours, eager


def main() -> None:
    print(machine())
    print_table("A small softmax, by outcome", ["outcome", "µs", "times a hit"], _outcomes())
    print_table("A hit, by entries in the LRU", ["entries", "times eager's time"], _entries())
    print_table("Softmax, ns an element", ["elements", "primcache", "eager"], _sizes())


if __name__ == "__main__":
    main()
