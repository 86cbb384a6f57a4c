"""oneDNN's verbose lines, from MKL-DNN 0.x to the versioned format of 3.6 and later."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from sys import intern

from primcache.report._read.fields import UnreadableLineError, is_decimal_comma, milliseconds
from primcache.report._tally import Cache, Cost, Key, Stream

_HEAD = re.compile(
    r"(v\d+,)?(?:\d+(?:[.,]\d+)?,)?(?:(primitive|graph|ukernel|common),)?([a-z_:]+),", re.ASCII
)
_HEADER = re.compile(r"(?:oneDNN|DNNL|Intel\S* MKL-DNN) v((\d{1,4})\.(\d{1,4})\.\d{1,4})", re.ASCII)
_ENGINE = re.compile(r"(?:cpu|gpu)\w*(?::\d+)?,")
_NAMED_VALUE = re.compile(r"[a-z]:")

_MISSES = frozenset({"create:cache_miss", "create"})
_PARTIAL_HITS = frozenset(
    {
        "create:kernel_cache_hit",
        "create:persistent_cache_hit",
        "create:nested_primitive_cache_hit",
        "create:from_cache_blob",
    }
)
_TIMED = _MISSES | _PARTIAL_HITS | {"exec", "create:cache_hit"}
_REMARKS = ("info", "warn", "debuginfo", "create:", "exec:", "compile:")
_BODY_FIELDS = 8
_BODY_FIELDS_BEFORE_ATTRIBUTES = 7  # MKL-DNN 1.0
_BODY_FIELDS_BEFORE_ENGINES = 6  # MKL-DNN 0.x

Dialect = tuple[str, bool, bool]
"""The marker, and whether lines carry a format version and a component."""


class OneDnnLog:
    """Tallies of oneDNN's lines. Two dialects in one log are two libraries, with a cache each."""

    def __init__(self) -> None:
        self.caches: dict[Dialect, Cache] = {}
        self.graph: defaultdict[str, Cost] = defaultdict(Cost)
        """Graph API lines by kind. Their time overlaps that of the primitives they run."""
        self.counts: Counter[str] = Counter()
        self.first_error = ""
        self._open: dict[Dialect, tuple[Cache, Stream]] = {}
        self._by_writer = {"": self._open}

    @property
    def calls(self) -> int:
        """Lookups and executions."""
        streams = (stream for cache in self.caches.values() for stream in cache.streams)
        return sum(it.position for it in streams) + sum(it.count for it in self.graph.values())

    def start_file(self) -> None:
        """Lines from here on come from other processes."""
        self._by_writer.clear()

    def switch_to(self, writer: str) -> None:
        """Lines from here on come from this container of the current file."""
        self._open = self._by_writer.setdefault(writer, {})

    def add(self, marker: str, text: str) -> None:
        """Count the line whose `text` follows `marker`."""
        head = _HEAD.match(text)
        if head is None:
            raise UnreadableLineError
        version, component, operation = head.groups()
        rest = text[head.end() :]
        dialect = (marker, version is not None, component is not None)
        if operation not in _TIMED or component == "graph":
            self._add_other(dialect, component, operation, rest)
            return

        cache, stream = self._open.get(dialect) or self._enter(dialect)
        body, _, time = rest.rpartition(",")
        key = cache.keys.get(body)
        if key is None:
            key, time = _parse(cache, marker, rest)
        ms = milliseconds(time)
        if ms is None:
            ms = self._missing_time()
        if operation == "exec":
            if not key.executions:
                stream.first_executions.mark(stream.position)
            key.executions += 1
            key.exec_ms += ms
        elif operation == "create:cache_hit":
            cache.hits += 1
            cache.create_ms += ms
            cache.hit_depths[stream.stack.touch(key)] += 1
            stream.builds.setdefault(key, 1)
        else:
            _add_build(cache, stream, key, operation, ms)
        stream.position += 1

    def _enter(self, dialect: Dialect) -> tuple[Cache, Stream]:
        if dialect not in self._open:
            cache = self.caches.setdefault(dialect, Cache("onednn"))
            self._open[dialect] = cache, cache.new_stream()
        return self._open[dialect]

    def _missing_time(self) -> float:
        self.counts["unreadable_times"] += 1
        return 0.0

    def _add_other(
        self, dialect: Dialect, component: str | None, operation: str, text: str
    ) -> None:
        if component == "graph" and (operation == "exec" or "cache_" in operation):
            self._add_graph(operation, text)
        elif operation.startswith("create_nested"):
            # Its time is in its parent's, but it takes a place in the cache.
            cache, stream = self._enter(dialect)
            stream.stack.touch(_parse(cache, dialect[0], text)[0])
            self.counts["nested_creations"] += 1
        elif operation == "error":
            self.counts["errors"] += 1
            self.first_error = self.first_error or text
        elif operation == "info" and (header := _HEADER.match(text)):
            # A header names no component even where the lines after it do.
            has_component = (int(header[2]), int(header[3])) >= (3, 3)
            cache, stream = self._enter((dialect[0], dialect[1], has_component))
            cache.version = cache.version or header[1]
            stream.headers += 1
        elif not operation.startswith(_REMARKS):
            raise UnreadableLineError

    def _add_graph(self, operation: str, text: str) -> None:
        if text.count(",") < _BODY_FIELDS:
            raise UnreadableLineError
        _, before, time = text.rsplit(",", 2)
        if is_decimal_comma(before, time):
            time = f"{before}.{time}"
        kind = {"exec": "executions", "compile:cache_miss": "misses"}.get(operation, "hits")
        ms = milliseconds(time)
        self.graph[kind].add(self._missing_time() if ms is None else ms)


def _add_build(cache: Cache, stream: Stream, key: Key, operation: str, ms: float) -> None:
    is_miss = operation in _MISSES
    cache.misses += is_miss
    cache.partial_hits += not is_miss
    cache.create_ms += ms
    cache.has_no_cache |= operation == "create"
    depth = stream.stack.touch(key)
    builds = stream.builds[key] = stream.builds.get(key, 0) + 1
    # Lines name no process, so each that printed a header may build the key once.
    if builds > stream.processes:
        cache.repeated_misses += is_miss
        cache.add_rebuild(stream, key, depth, ms)
        return
    key.builds += 1
    key.build_ms += ms
    if builds == 1:
        stream.first_builds.mark(stream.position)


def _parse(cache: Cache, marker: str, text: str) -> tuple[Key, str]:
    """The key and the time field of a line that is new or untidy."""
    body, time = _split_time(marker, text)
    if body not in cache.keys:
        cache.keys[body] = _key(body)
    return cache.keys[body], time


def _body_fields(marker: str, text: str) -> int:
    if not _ENGINE.match(text):
        return _BODY_FIELDS_BEFORE_ENGINES
    return _BODY_FIELDS_BEFORE_ATTRIBUTES if marker == "mkldnn_verbose," else _BODY_FIELDS


def _split_time(marker: str, text: str) -> tuple[str, str]:
    """Part a line's body from its time, which a decimal comma may have made two fields."""
    fields = text.split(",")
    expected = _body_fields(marker, text)
    if len(fields) == expected and fields[0] == "gpu" and marker != "onednn_verbose,":
        return text, ""  # At level 1, versions 1.0 and 1.1 don't wait for a GPU to time it.
    if len(fields) <= expected:
        raise UnreadableLineError
    if len(fields) > expected + 1:
        # The time is the first number after the problem, whatever a logger has appended. A
        # decimal comma in an attribute moves both along.
        for index in range(expected, len(fields)):
            problem, time = fields[index - 1], fields[index]
            if problem and not _NAMED_VALUE.search(problem) and milliseconds(time) is not None:
                if index + 1 < len(fields) and is_decimal_comma(time, fields[index + 1]):
                    time = f"{time}.{fields[index + 1]}"
                return ",".join(fields[:index]), time
    return ",".join(fields[:-1]), fields[-1]


def _key(body: str) -> Key:
    fields = body.split(",")
    engine = fields.pop(0) if _ENGINE.match(body) else "cpu"
    primitive, implementation, propagation, descriptors = map(intern, fields[:4])
    return Key(
        primitive, implementation, descriptors, fields[-1], intern(f"{engine} {propagation}")
    )
