"""Overrides of the rule's limits, and the defaults that they override."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from fnmatch import fnmatchcase

import torch

from primcache.pytorch.arrays import plain

PRECISIONS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
"""The dtypes that can be judged, coarsest first."""

_RANGES = {
    "multiple": math.inf,
    "atol": math.inf,
    "cosine": 1,
    "norm": math.inf,
    "kl": math.inf,
    "top1": 1,
    "neighbours": 1,
}


@dataclass(frozen=True)
class Limits:
    multiple: float = 4.0
    atol: float = 0.0
    cosine: float = 0.99
    norm: float = 0.05
    kl: float = 0.05
    top1: float = 0.9
    neighbours: float = 0.9

    def is_stricter_than(self, other: Limits) -> bool:
        """Whether any one limit is."""
        ceilings = zip(
            (self.multiple, self.norm, self.kl), (other.multiple, other.norm, other.kl), strict=True
        )
        floors = ("cosine", "top1", "neighbours")
        has_higher_floor = any(getattr(self, name) > getattr(other, name) for name in floors)
        return has_higher_floor or any(mine < theirs for mine, theirs in ceilings)


@dataclass(frozen=True)
class Tolerance:
    """Other limits for some tensors. The last match wins, and none excuses a NaN or an infinity."""

    name: str = "*"
    """A shell-style pattern for the whole name, such as ``*.bias.grad``."""
    dtype: torch.dtype | None = None
    """The precision that the tensor was computed in, which autocast sets; None for any."""
    multiple: float | None = None
    """How many times eager's error the candidate's may be."""
    _: KW_ONLY
    reason: str
    """Why the default is wrong here."""
    atol: float | None = None
    """An absolute error that always passes."""
    cosine: float | None = None
    """The least cosine similarity, where there is no float64 run."""
    norm: float | None = None
    """The greatest relative difference in norm, where there is no float64 run."""
    kl: float | None = None
    """The greatest mean KL divergence of logits, at a lower precision."""
    top1: float | None = None
    """The least share of rows of logits with eager's first choice, at a lower precision."""
    neighbours: float | None = None
    """The least share of the texts' nearest neighbours that ``embeddings`` keep."""

    def __post_init__(self) -> None:
        for field in ("dtype", *_RANGES):
            object.__setattr__(self, field, plain(getattr(self, field)))
        for field in ("name", "reason"):
            text = getattr(self, field)
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"expected a Tolerance to have a {field}, got {text!r}")
        require_precision("dtype", self.dtype, PRECISIONS)
        if not self._changes():
            raise ValueError(f"expected a Tolerance to set one of {', '.join(_RANGES)}, got none")
        for field, value in self._changes().items():
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and math.isfinite(value) and 0 <= value <= _RANGES[field]):
                span = "from 0 to 1" if _RANGES[field] == 1 else "of 0 or more"
                raise ValueError(f"expected {field} to be a finite number {span}, got {value!r}")

    def _changes(self) -> dict[str, float]:
        return {name: value for name in _RANGES if (value := getattr(self, name)) is not None}


def limits_of(tolerance: Tolerance | None) -> Limits:
    return replace(Limits(), **tolerance._changes()) if tolerance else Limits()


def last_match(table: Sequence[Tolerance], name: str, precision: torch.dtype) -> Tolerance | None:
    for tolerance in reversed(table):
        if tolerance.dtype in (None, precision) and fnmatchcase(name, tolerance.name):
            return tolerance
    return None


def require_precision(argument: str, value: object, accepted: Sequence[torch.dtype]) -> None:
    if value is not None and value not in accepted:
        names = ", ".join(map(str, accepted))
        raise ValueError(f"expected {argument} to be {names} or None, got {value!r}")


def coarsest(*dtypes: torch.dtype | None) -> torch.dtype:
    """The least precise floating-point dtype among these, or float32 if there is none."""
    reals = {dtype.to_real() for dtype in dtypes if dtype}
    return next((dtype for dtype in PRECISIONS if dtype in reals), torch.float32)
