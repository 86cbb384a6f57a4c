"""Collects a plan's steps, with the memory that they use and the guards on their inputs."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from primcache.core.layout import Meta
from primcache.core.primitive import Primitive
from primcache.core.steps import ABSENT, SCRATCH, Place, Step
from primcache.core.window_steps import WindowStep

Watch = Literal["nothing", "filters", "decides"]


class Guard(NamedTuple):
    """The inputs on which a oneDNN kernel agrees with torch; results for the rest are repaired.

    NaN is always outside. `flagged` says that the processor raises its invalid-operation flag for
    every input that needs repair, which spares a call that is not in place from reading them twice.
    """

    low: float = -math.inf
    high: float = math.inf
    tiny: float = 0.0
    flagged: bool = False


class Steps:
    """Collects all that a plan is built from. A digest of its attributes is the plan's key."""

    def __init__(self, *steps: Step | WindowStep) -> None:
        self.items: list[Step | WindowStep] = list(steps)
        self.scans: list[tuple[Place, Meta, Guard]] = []
        self.watch: Watch = "nothing"
        self.slots: dict[int, Meta] = {}
        self.scratch_bytes = 0
        self.threads = 1
        """The most that our own steps use."""

    def add(self, step: Step) -> None:
        self.items.append(step)

    def slot(self, index: int, meta: Meta | None) -> Place:
        """Declares what a call passes as an operand, or as `RESULT.slot`."""
        if meta is None:
            return ABSENT
        self.slots[index] = meta
        return Place(index)

    def scratch(self, count: int) -> Place:
        place = SCRATCH.after(self.scratch_bytes)
        self.scratch_bytes += -(-count // 64) * 64
        return place

    def guard(self, place: Place, meta: Meta, guard: Guard | None) -> None:
        """Has each call look for values outside `guard` in the dense tensor at `place`."""
        if guard is not None:
            self.scans.append((place, meta, guard))
            if guard.flagged:
                self.watch = "filters"

    @property
    def primitives(self) -> list[Primitive]:
        return [kernel for step in self.items if (kernel := getattr(step, "kernel", None))]
