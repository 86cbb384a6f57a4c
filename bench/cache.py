"""What does the cache gain, what does each bypass cost, and do costs stay flat as things grow?"""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

import primcache
from bench.harness import machine, print_table, seconds_per_call

DEFAULTS: dict[str, Any] = {
    "capacity": 1024,
    "onednn_capacity": None,
    "bypass_dynamic": "auto",
    "route": "fastest",
}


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


def _never_repeating(function: Callable[..., object]) -> Callable[[], object]:
    """Tiny tensors, none with the key of another, and more than `_interleaved` asks for."""
    data = torch.randn(1024)
    shapes = [(rows, size) for rows in range(2, 65) for size in range(2, 65) if rows * size <= 256]
    inputs = itertools.cycle([data[: rows * size].view(rows, size) for rows, size in shapes])
    return lambda: function(next(inputs), -1)


def _outcomes() -> Iterator[tuple[str, float, float, float]]:
    always = {"bypass_dynamic": "always"}
    few, many = partial(_cycle, count=8), partial(_cycle, count=100)
    cases: dict[str, tuple[dict[str, Any], Callable[..., Callable[[], object]], int]] = {
        "hit": ({}, few, 16),
        "bypass:inplace, a recent shape": ({}, few, 16),
        "bypass:inplace, 100 shapes in turn": ({}, many, 100),
        "bypass:dynamic, a recent shape": (always, few, 16),
        "bypass:dynamic, 100 shapes in turn": (always, many, 100),
        "bypass:dynamic, a shape never seen": ({}, _never_repeating, 40),
        "bypass:disabled (capacity 0)": ({"capacity": 0}, few, 16),
    }
    for name, (settings, inputs, warm_up) in cases.items():
        ours = inputs(primcache.softmax_ if "inplace" in name else primcache.softmax)
        # Emptying oneDNN's own cache keeps a shape new to it in every round.
        anew = {"onednn_capacity": 0} if inputs is _never_repeating else {}
        eager, default, onednn = _interleaved(
            {
                "eager": ({}, inputs(torch.softmax), warm_up),
                "default": (settings, ours, warm_up),
                "onednn": (settings | anew | {"route": "onednn"}, ours, warm_up),
            }
        )
        yield name, default, default / eager, onednn / eager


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


def _recording() -> Iterator[tuple[str, float, float]]:
    call, count = _cycle(primcache.softmax, 8), 2000

    def timed() -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count * 1e6

    samples: defaultdict[str, list[float]] = defaultdict(list)
    for _ in range(9):
        samples["not recorded"].append(timed())
        with primcache.record() as recording:
            samples["recorded"].append(timed())
            recording.events.clear()
            samples["recorded, after its events were read"].append(timed())
        with primcache.record(limit=0):
            samples["beyond the recording's limit"].append(timed())
    medians = {name: statistics.median(times) for name, times in samples.items()}
    for name, microseconds in medians.items():
        yield name, microseconds, microseconds / medians["not recorded"]


def _recording_other_outcomes() -> Iterator[tuple[str, float, float, float]]:
    """What recording adds to each kind of call, beside the time of a hit that is not recorded."""
    doubles, count = torch.randn(1, 16, dtype=torch.float64), 400
    kinds: dict[str, Callable[[], Callable[[], object]]] = {
        "hit": lambda: _cycle(primcache.softmax, 8),
        "a shape never seen": lambda: _never_repeating(primcache.softmax),
        "fallback": lambda: lambda: primcache.softmax(doubles, -1),
    }
    samples: defaultdict[tuple[str, bool], list[float]] = defaultdict(list)
    for _, name, is_recorded in itertools.product(range(9), kinds, (False, True)):
        primcache.clear()
        call = kinds[name]()
        with primcache.record() if is_recorded else nullcontext():
            for _ in range(40):
                call()
            start = time.perf_counter()
            for _ in range(count):
                call()
            samples[name, is_recorded].append((time.perf_counter() - start) / count * 1e6)
    medians = {case: statistics.median(times) for case, times in samples.items()}
    for name in kinds:
        plain, recorded = medians[name, False], medians[name, True]
        yield name, plain, recorded, (recorded - plain) / medians["hit", False]


def main() -> None:
    print(machine())
    print_table(
        "A small softmax, by outcome",
        ["outcome", "µs", "times eager's time", 'the same, route="onednn"'],
        _outcomes(),
    )
    print_table("A hit, by entries in the LRU", ["entries", "times eager's time"], _entries())
    print_table("A hit, by how it is recorded", ["hit", "µs", "times a plain hit"], _recording())
    print_table(
        "Recording, by outcome",
        ["call", "µs", "µs, recorded", "the difference, in plain hits"],
        _recording_other_outcomes(),
    )


if __name__ == "__main__":
    main()
