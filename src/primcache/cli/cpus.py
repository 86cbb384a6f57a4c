"""How many CPUs this process may use. torch's thread count heeds no cgroup's quota."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROCESS = Path("/proc/self")
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
"""For each version's file system, the files that hold the time allowed and its period."""


class Limits(NamedTuple):
    affinity: int
    quota: float | None

    def __str__(self) -> str:
        quota = "no quota" if self.quota is None else f"a quota of {self.quota:g}"
        return f"{self.affinity} in the affinity mask, {quota}"

    def advice(self, threads: int) -> str:
        # Rounded down, since a process that overdraws its quota is stopped until the next period.
        usable = max(1, int(min(self.affinity, self.quota or self.affinity)))
        sharing = f"keep workers times threads at {usable} or below"
        if threads <= usable:
            return sharing
        return f"{threads} threads are too many: set OMP_NUM_THREADS={usable}, and {sharing}"


def limits() -> Limits:
    return Limits(len(os.sched_getaffinity(0)), min(_quotas(), default=None))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _lines(path: Path) -> Iterator[str]:
    """A path in them may hold Unicode's other line ends and spaces, which Linux doesn't escape."""
    return filter(None, _read(path).split("\n"))


def _quotas() -> Iterator[float]:
    """Those of the process's cgroup and of the ones above it, which all apply."""
    groups = {}
    for line in _lines(PROCESS / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _lines(PROCESS / "mountinfo"):
        fields, _, rest = line.partition(" - ")
        root, mount = map(_unescaped, fields.split(" ")[3:5])
        system = rest.partition(" ")[0]
        if system not in groups or not groups[system].is_relative_to(root):
            continue
        inside = groups[system].relative_to(root)
        for folder in (inside, *inside.parents):
            text = "".join(_read(mount / folder / name) for name in _QUOTA_FILES[system])
            if found := re.fullmatch(r"(\d+)\s([1-9]\d*)\s*", text):
                yield int(found[1]) / int(found[2])


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path))
