"""What a log collector puts around a line: a tag that names its container, or a JSON record."""

from __future__ import annotations

import json
import re

# Only known forms count. To take any prefix for a container's name would give each timestamp and
# each state of a progress bar a cache of its own, and so hide real thrashing.
_TAG = re.compile(
    r"""
      \[[a-z][a-z_.]*[-/\d][\w./@-]*\]                 # kubectl --prefix; torchrun
    | [A-Za-z][\w.@-]*\ +\|\                           # docker compose; docker service
    | [a-z][a-z\d.]*-[a-z\d.-]+\ [a-z][a-z\d-]*\       # stern
    | \[\d+,\d+\](?=<std)                              # mpirun --tag-output
    | \(\w+\ pid=\d+[^)]*\)                            # Ray
    """,
    re.VERBOSE | re.ASCII,
)
_UNIT = re.compile(r"(?<!\S)\S+ [\w.@/-]+\[\d+\](?=: )|\[rank\d+\]", re.ASCII)
_FIELD = re.compile(
    r'"(?:[\w.]*[._])?(?:pod|container|host|namespace|logstream)[._]?(?:name|id)?": ?"([^"]*)"',
    re.ASCII | re.IGNORECASE,
)
_decode = json.JSONDecoder(strict=False).raw_decode


def leading_tag(line: str) -> str:
    """The start of `line` that names a container or a worker, if any."""
    tag = _TAG.match(line)
    return tag[0] if tag else ""


def unwrap(line: str, start: int) -> tuple[str, str]:
    """Who wrote `line`, and its text from the marker at `start` on, less JSON's escapes.

    The writer is empty if the line doesn't say. The text may be several lines.
    """
    prefix, text = line[:start], line[start:]
    writer = leading_tag(prefix)
    if "]:" in prefix and (unit := _UNIT.search(prefix)):  # syslog, the journal, or a rank
        writer += unit[0]
    if '":' in prefix or '="' in prefix:
        try:
            decoded, end = _decode(f'"{text}')
        except json.JSONDecodeError:  # The quote belonged to the program's own text.
            return writer, text
        rest = text[end - 1 :]
        return writer + " ".join(_FIELD.findall(prefix + rest)), f"{decoded}\n{rest}"
    return writer, text
