"""The sentences that open and close a report."""

from __future__ import annotations

from typing import Any

from primcache.report._analyse.finding import counted, duration, share
from primcache.report._read.lines import MAX_LINE_LENGTH
from primcache.report._read.log import Log

NO_LINES_HELP = (
    "To make a log, use `primcache run -- COMMAND`, or set ONEDNN_VERBOSE=2 (DNNL_VERBOSE=2 "
    "before oneDNN 2.5) and PRIMCACHE_VERBOSE=2 and keep both stdout and stderr. "
)
NEVER_CALLED = (
    "oneDNN may never have been called: PyTorch on x86 sends float32 matrix products to MKL and "
    "runs small convolutions itself, so a model such as GPT-2 prints nothing at any level."
)


def verdict(figures: dict[str, Any]) -> list[str]:
    """For each cache, building against executing and whether misses go on; then wall time."""
    onednn, wall_ms = figures["onednn"], figures["wall_ms"]
    if figures["failures"] and not figures["caches"]:
        return list(figures["failures"])
    lines = [f"{_time_split(cache)} {_warm_up(cache)}" for cache in figures["caches"]]
    if onednn and (graph := onednn["graph"]):
        lines.append(
            f"oneDNN's graph API, counted apart: {duration(graph['compile_ms'])} compiling "
            f"({counted(graph['misses'], 'miss', 'misses')}), {duration(graph['exec_ms'])} "
            "executing."
        )
    if onednn is None and figures["primcache"] is None:
        if wall_ms is not None:
            return [f"The program printed no verbose lines in {duration(wall_ms)}. {NEVER_CALLED}"]
        return [f"No verbose lines were found. {NO_LINES_HELP}If they were set, {NEVER_CALLED}"]
    if not lines:
        lines.append("No primitive was built or executed.")
    if wall_ms is not None:
        spent = onednn["create_ms"] + onednn["exec_ms"] if onednn else 0.0
        line = f"oneDNN accounts for {share(spent, wall_ms)} of {duration(wall_ms)} of wall time"
        summed = onednn and onednn["processes"] > 1
        lines.append(f"{line}, summed over processes." if summed else f"{line}.")
    return [*figures["failures"], *lines]


def notes(log: Log, unreadable_times: int) -> list[str]:
    """What the figures leave out."""
    lines = []
    if first := log.first_unreadable:
        lines.append(
            f"{counted(log.unreadable_lines, 'marked line')} could not be read. The first is "
            f"line {first.line} of {first.source}: {first.text}"
        )
    if unreadable_times:
        lines.append(f"{counted(unreadable_times, 'line')} had no readable time, taken as 0 ms.")
    if log.long_lines:
        lines.append(
            f"Skipped {counted(log.long_lines, 'line')} of over {MAX_LINE_LENGTH:,} characters."
        )
    if errors := log.onednn.counts["errors"]:
        lines.append(
            f"oneDNN printed {counted(errors, 'error')}. The first: {log.onednn.first_error}"
        )
    if pid := log.plans.shared_pid:
        lines.append(
            f"Several processes have the id {pid}, and nothing on their lines tells them apart. If "
            "they ran at once, as containers do, the repeated misses are false: save a log for "
            "each, or use `kubectl logs --prefix`."
        )
    lines += (f"{name} is {damage}." for name, damage in log.damaged_sources.items())
    lines += (
        f"{name} changes from UTF-16 to another encoding at line {number}, and lines after that "
        r"were not read. To read them: tr -d '\000\376\377' < LOG | primcache report -"
        for name, number in log.garbled_sources.items()
    )
    if log.readable_lines:
        lines += (f"{it.name} has no verbose lines." for it in log.sources if not it.readable_lines)
    return lines


def _time_split(cache: dict[str, Any]) -> str:
    building, executing = cache["create_ms"], cache["exec_ms"]
    if not cache["executions"]:
        return f"{cache['name']}: {duration(building)} building; no executions are logged."
    if cache["warm_up"] == "unknown" and not building:
        return f"{cache['name']}: {duration(executing)} executing; no builds are logged."
    return (
        f"{cache['name']}: {duration(building)} building ({share(building, building + executing)})"
        f", {duration(executing)} executing."
    )


def _warm_up(cache: dict[str, Any]) -> str:
    late = f"{cache['late_misses']:,} in the last third"
    return {
        "settled": "Misses stop after warm-up" + (f", but for {late}." if late[0] != "0" else "."),
        "continuing": f"Misses go on after warm-up: {late}.",
        "too-short": "The log is too short to tell whether misses go on after warm-up.",
        "unknown": "Only a level-2 log tells whether misses go on after warm-up.",
    }[cache["warm_up"]]
