"""Why a log can't be taken for the story of its run."""

from __future__ import annotations

from collections.abc import Iterator

from primcache.report._analyse.finding import counted
from primcache.report._read.lines import MAX_LINE_LENGTH
from primcache.report._read.log import Log, Source

# A crash or a rotation cuts a line or two. More than this share is the way the log was saved.
_MOST_UNREADABLE_SHARE = 0.1
_MOST_CUT_BY_CHANCE = 2


def failures(log: Log) -> list[str]:
    """A sentence for each source that was not read as it was printed, with the cause and cure."""
    return [sentence for source in log.sources for sentence in _failures(source, log)]


def is_distorted(source: Source) -> bool:
    """Whether the calls that were read would give false findings.

    Replayed backwards, each first build looks like a rebuild. Wrapping spares only short lines.
    """
    return source.has_calls and (source.is_reversed or _has_many_cuts(source))


def _has_many_cuts(source: Source) -> bool:
    marked = source.unreadable_lines + source.readable_lines
    return source.unreadable_lines > max(_MOST_CUT_BY_CHANCE, marked * _MOST_UNREADABLE_SHARE)


def _failures(source: Source, log: Log) -> Iterator[str]:
    name, unreadable = source.name, source.unreadable_lines
    marked = unreadable + source.readable_lines
    if source.is_reversed:
        yield (
            f"Expected the oldest line first, but {name} has its newest line first, in the reverse "
            "order of the run. To read it: tac LOG | primcache report -"
        )
    if _has_many_cuts(source) or (unreadable and not source.has_calls):
        cause = (
            f"The widest has {source.widest_unreadable:,} characters: if lines were wrapped or "
            "cut at that width, save the log again with whole lines."
        )
        if source.widest_unreadable > MAX_LINE_LENGTH:
            cause = f"A line may have {MAX_LINE_LENGTH:,} characters: save one record on each."
        yield (
            f"Expected whole verbose lines, but {unreadable:,} of "
            f"{counted(marked, 'marked line')} in {name} could not be read. {cause}"
        )
    elif not marked and (obstacle := log.damaged_sources.get(name, source.obstacle)):
        yield f"Expected verbose lines, but {name} is {obstacle}."
