"""primcache's own verbose lines."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import unquote

from primcache.observe.events import LINE_EVENTS, LINE_FIELDS
from primcache.report._read.fields import UnreadableLineError, is_decimal_comma, milliseconds
from primcache.report._tally import Cache, Cost, Key, Stream

_OUTCOMES: dict[str, str] = {name: outcome for outcome, name in LINE_EVENTS.items()}
_OTHER_EVENTS = ("exec", "evict", "pack", "repair")
_FIELDS = 1 + len(LINE_FIELDS)
"""After the marker, with the format's version."""
_Name = TypeVar("_Name")
_HEADER = re.compile(r"primcache v([^,]*),oneDNN v?([^,]*),.*\blevel:(\d+),pid:(\d+)")


@dataclass(slots=True)
class Cause:
    """The calls of one operator that share an outcome other than a hit, and its reason."""

    detail: str
    """Of the first such call."""
    cost: Cost = field(default_factory=Cost)
    sites: Counter[str] = field(default_factory=Counter)

    def absorb(self, other: Cause) -> None:
        self.cost.count += other.cost.count
        self.cost.ms += other.cost.ms
        self.sites += other.sites


def _count(causes: dict[_Name, Cause], name: _Name, detail: str, site: str, ms: float) -> None:
    cause = causes.get(name)
    if cause is None:
        cause = causes[name] = Cause(unquote(detail))
    cause.cost.add(ms)
    if site:
        cause.sites[unquote(site)] += 1


class PlanLog:
    """Tallies of primcache's lines, which name their process and give each miss a reason."""

    def __init__(self) -> None:
        self.cache = Cache("primcache")
        self.causes: dict[tuple[str, str, str], Cause] = {}
        """By outcome, operator and reason."""
        self.rebuilding_bypasses: dict[tuple[str, str], Cause] = {}
        """Those that built a plan which the process had built before, by operator and reason."""
        self.packings: dict[tuple[str, str, str], Cause] = {}
        """By operator, weight and reason."""
        self.repairs: dict[str, Cause] = {}
        self.counts: Counter[str] = Counter()
        self.onednn_versions: set[str] = set()
        self._streams: dict[str, Stream] = {}
        self._by_writer = {"": self._streams}
        self._evicted: set[tuple[Stream, str]] = set()
        self._reused: dict[Stream, str] = {}
        self.shared_pid = ""
        """One that two processes announced, and under which a held key then missed."""

    @property
    def calls(self) -> int:
        """Lookups, executions and fallbacks; some count twice."""
        planned = sum(stream.position for stream in self.cache.streams)
        return planned + sum(cause.cost.count for cause in self.causes.values())

    def start_file(self) -> None:
        """Lines from here on come from other processes, even if their ids are the same."""
        self._by_writer.clear()

    def switch_to(self, writer: str) -> None:
        """Lines from here on come from this container, which has process ids of its own."""
        self._streams = self._by_writer.setdefault(writer, {})

    def add(self, text: str) -> None:
        """Count the line whose `text` follows the marker."""
        if text.startswith("v1,info,"):
            self._add_header(text)
            return
        fields = text.split(",")
        if len(fields) < _FIELDS or fields[0] != "v1":
            raise UnreadableLineError
        event, op, reason, impl, operands, attributes, _, digest, detail, site, pid, time = fields[
            1:_FIELDS
        ]
        outcome = _OUTCOMES.get(event)
        if not pid.isdigit() or (outcome is None and event not in _OTHER_EVENTS):
            raise UnreadableLineError
        if len(fields) > _FIELDS and is_decimal_comma(time, fields[-1]):
            time = f"{time}.{fields[-1]}"
        ms = milliseconds(time)
        if ms is None:
            self.counts["unreadable_times"] += 1
            ms = 0.0

        stream = self._streams.get(pid) or self._start_process(pid)
        if event == "evict":
            self.counts["evictions"] += 1
            self._evicted.add((stream, digest))
            return
        if event == "pack":
            weight = " ".join(each for each in operands.split() if each.endswith(":packed"))
            _count(self.packings, (op, weight, reason), detail, site, ms)
            return
        if event == "repair":
            _count(self.repairs, op, detail, site, ms)
            return
        if outcome not in (None, "hit"):
            _count(self.causes, (str(outcome), op, reason), detail, site, ms)
        if outcome == "fallback":
            return
        key = self.cache.keys.get((digest, operands))
        if key is None:
            key = Key(unquote(op), unquote(impl), unquote(operands), "", attributes, unquote(site))
            self.cache.keys[digest, operands] = key
        if outcome is None:
            key.executions += 1
            key.exec_ms += ms
        else:
            is_rebuilt = ms > 0 and outcome != "hit" and self._note_build(stream, digest)
            if is_rebuilt and outcome == "bypass":
                _count(self.rebuilding_bypasses, (op, reason), detail, site, ms)
            self._add_lookup(stream, key, digest, outcome, reason, ms, is_rebuilt)
        stream.position += 1

    def _start_process(self, pid: str) -> Stream:
        stream = self._streams[pid] = self.cache.new_stream()
        return stream

    def _add_header(self, text: str) -> None:
        if header := _HEADER.search(text):
            self.cache.version = header[1]
            self.onednn_versions.add(header[2])
            self.cache.hides_hits |= header[3] == "1"
            is_reused = header[4] in self._streams
            stream = self._start_process(header[4])
            if is_reused:
                self._reused[stream] = header[4]

    @staticmethod
    def _note_build(stream: Stream, digest: str) -> bool:
        """Says whether the process has built this plan before."""
        earlier = stream.builds.get(digest, 0)
        stream.builds[digest] = earlier + 1
        return earlier > 0

    def _add_lookup(
        self,
        stream: Stream,
        key: Key,
        digest: str,
        outcome: str,
        reason: str,
        ms: float,
        is_rebuilt: bool,
    ) -> None:
        cache = self.cache
        cache.create_ms += ms
        if outcome == "hit":
            cache.hits += 1
            cache.hit_depths[stream.stack.touch(digest)] += 1
            return
        if outcome == "miss":
            cache.misses += 1
            depth = stream.stack.touch(digest)
            # The runtime's memory of evicted keys is bounded; the log's is not.
            evicted = reason == "evicted" or (stream, digest) in self._evicted
            self._evicted.discard((stream, digest))
            cache.repeated_misses += evicted or depth > 0
            if depth and not evicted:
                self.shared_pid = self._reused.get(stream, self.shared_pid)
            if evicted:
                cache.add_rebuild(stream, key, depth, ms)
                return
        elif is_rebuilt:
            stream.rebuilds.mark(stream.position)
            return
        elif reason != "dynamic" and not ms:
            return
        key.builds += 1
        key.build_ms += ms
        stream.first_builds.mark(stream.position)
