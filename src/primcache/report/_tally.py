"""What is remembered of one cache. Its size follows the distinct keys, never the lines."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

_TIMELINE_BUCKETS = 256
_STACK_BLOCK = 2048


@dataclass(slots=True, eq=False)
class Key:
    """One problem, as the log spells it, and what it cost in all processes."""

    primitive: str
    implementation: str
    operands: str
    """oneDNN's memory descriptors, or primcache's operands."""
    problem: str = ""
    variant: str = ""
    """What else sets it apart: oneDNN's engine and propagation kind, primcache's attributes."""
    site: str = ""
    """Where the first call came from, if the log says."""
    builds: int = 0
    """Builds that no larger cache would have saved."""
    build_ms: float = 0.0
    executions: int = 0
    exec_ms: float = 0.0


@dataclass(slots=True)
class Cost:
    """A number of events and the time they took."""

    count: int = 0
    ms: float = 0.0

    def add(self, ms: float) -> None:
        self.count += 1
        self.ms += ms


class Timeline:
    """Counts by position in a log of unknown length: buckets double in width as it grows."""

    def __init__(self) -> None:
        self._width = 1
        self._counts: Counter[int] = Counter()

    def mark(self, position: int) -> None:
        while position >= self._width * _TIMELINE_BUCKETS:
            merged: Counter[int] = Counter()
            for bucket, count in self._counts.items():
                merged[bucket // 2] += count
            self._counts = merged
            self._width *= 2
        self._counts[position // self._width] += 1

    def since(self, position: float) -> int:
        """Marks in the buckets that start at or after `position`."""
        return sum(n for bucket, n in self._counts.items() if bucket * self._width >= position)


class LruStack:
    """Replays an LRU cache of every capacity at once (Mattson's stack algorithm)."""

    def __init__(self) -> None:
        self._clock = 0
        self._last_use: dict[Hashable, int] = {}
        # Each key's last use in rising order, in blocks so that removing an old one moves little.
        self._blocks: list[list[int]] = [[]]
        self._block_starts = [0]

    def __len__(self) -> int:
        return len(self._last_use)

    def touch(self, key: Hashable) -> int:
        """Use `key`; return the least capacity at which that is a hit, or 0 on its first use."""
        blocks = self._blocks
        previous = self._last_use.get(key)
        depth = 0
        if previous is not None:
            place = bisect_right(self._block_starts, previous) - 1
            block = blocks[place]
            index = bisect_left(block, previous)
            depth = len(block) - index
            del block[index]
            if block is not blocks[-1]:
                depth += sum(map(len, blocks[place + 1 :]))
                if not block:
                    del blocks[place], self._block_starts[place]
        self._clock = self._last_use[key] = self._clock + 1
        if len(blocks[-1]) >= _STACK_BLOCK:
            blocks.append([])
            self._block_starts.append(self._clock)
        blocks[-1].append(self._clock)
        return depth


@dataclass(slots=True, eq=False)
class Stream:
    """The lines of one process, or of several that share a file and can't be told apart."""

    headers: int = 0
    position: int = 0
    """Lookups and executions so far: the log's clock."""
    stack: LruStack = field(default_factory=LruStack)
    builds: dict[Hashable, int] = field(default_factory=dict)
    first_builds: Timeline = field(default_factory=Timeline)
    rebuilds: Timeline = field(default_factory=Timeline)
    first_executions: Timeline = field(default_factory=Timeline)

    @property
    def processes(self) -> int:
        return max(1, self.headers)


@dataclass(eq=False)
class Cache:
    """One library's cache, summed over the processes that use it."""

    layer: str
    """``onednn`` or ``primcache``."""
    version: str = ""
    keys: dict[Hashable, Key] = field(default_factory=dict)
    """In order of first appearance."""
    streams: list[Stream] = field(default_factory=list)
    hits: int = 0
    partial_hits: int = 0
    misses: int = 0
    repeated_misses: int = 0
    create_ms: float = 0.0
    hit_depths: Counter[int] = field(default_factory=Counter)
    """Hits by `LruStack.touch`'s depth."""
    rebuild_depths: dict[int, Cost] = field(default_factory=dict)
    rebuilt_keys: Counter[Key] = field(default_factory=Counter)
    has_no_cache: bool = False
    """The library printed a bare ``create``: it was built before, or without, the cache."""
    hides_hits: bool = False
    """primcache at level 1, which prints misses alone."""

    @property
    def name(self) -> str:
        library = "primcache" if self.layer == "primcache" else "oneDNN"
        return f"{library} {self.version}".rstrip()

    @property
    def lookups(self) -> int:
        return self.hits + self.partial_hits + self.misses

    @property
    def executions(self) -> int:
        return sum(key.executions for key in self.keys.values())

    @property
    def exec_ms(self) -> float:
        return sum(key.exec_ms for key in self.keys.values())

    def new_stream(self) -> Stream:
        self.streams.append(Stream())
        return self.streams[-1]

    def add_rebuild(self, stream: Stream, key: Key, depth: int, ms: float) -> None:
        self.rebuild_depths.setdefault(depth, Cost()).add(ms)
        self.rebuilt_keys[key] += 1
        stream.rebuilds.mark(stream.position)
