"""The settings, their environment variables, and which of them are in force for a call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypedDict, get_args

BypassInplace = Literal["calls", "ops", "never"]
BypassDynamic = Literal["auto", "always", "never"]
Route = Literal["fastest", "onednn"]
Isa = Literal["portable", "avx2", "avx512"]
ISAS: tuple[Isa, ...] = get_args(Isa)
"""From the lowest up, as in ``pc_isa``."""


class LocalChanges(TypedDict, total=False):
    bypass_inplace: BypassInplace
    bypass_dynamic: BypassDynamic
    route: Route
    strict: bool


class ProcessChanges(LocalChanges, total=False):
    capacity: int
    verbose: int
    verbose_file: str | os.PathLike[str] | None
    onednn_capacity: int | None
    max_isa: Isa | None


@dataclass(frozen=True, slots=True)
class Settings:
    capacity: int = 1024
    bypass_inplace: BypassInplace = "calls"
    bypass_dynamic: BypassDynamic = "auto"
    route: Route = "fastest"
    strict: bool = False
    verbose: int = 0
    verbose_file: str | os.PathLike[str] | None = None
    onednn_capacity: int | None = None
    max_isa: Isa | None = None

    @property
    def keeps_to_onednn(self) -> bool:
        return self.route == "onednn"

    @property
    def bits(self) -> int:
        return sum(bits.get(getattr(self, name), 0) for name, bits in _BITS.items())


# The values that the native route must know of, as `Setting` in native/runtime/policy.hpp has them.
_BITS: Mapping[str, Mapping[object, int]] = {
    "route": {"onednn": 1},
    "strict": {},
    "bypass_inplace": {"never": 4, "ops": 8},
    "bypass_dynamic": {"always": 16, "never": 32},
    "capacity": {0: 64},
}


class _Rule(NamedTuple):
    accepted: str
    allows: Callable[[Any], bool]
    parse: Callable[[str], object] = str


def _choice(*choices: str) -> _Rule:
    return _Rule(
        " or ".join(map(repr, choices)), lambda value: isinstance(value, str) and value in choices
    )


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True)
_TRUTH |= dict.fromkeys(("0", "false", "no", "off"), False)
_COUNT = "an integer from 0 to 2147483647"
_RULES = {
    "capacity": _Rule(_COUNT, _is_count, int),
    "bypass_inplace": _choice("calls", "ops", "never"),
    "bypass_dynamic": _choice("auto", "always", "never"),
    "route": _choice("fastest", "onednn"),
    "strict": _Rule(
        "True or False (1 or 0 in the environment)",
        lambda value: type(value) is bool,
        lambda text: _TRUTH.get(text.lower(), text),
    ),
    "verbose": _Rule("0, 1 or 2", lambda value: _is_count(value) and value <= 2, int),
    "verbose_file": _Rule(
        "a path, or None for stderr",
        lambda value: value is None or (isinstance(value, str | os.PathLike) and value != ""),
    ),
    "onednn_capacity": _Rule(
        f"{_COUNT}, or None for oneDNN's default",
        lambda value: value is None or _is_count(value),
        int,
    ),
    "max_isa": _Rule(
        f"{' or '.join(map(repr, ISAS))}, or None for the widest",
        lambda value: value is None or _choice(*ISAS).allows(value),
        str.lower,
    ),
}
NAMES = tuple(_RULES)


def validate(changes: Mapping[str, object], names: tuple[str, ...] = NAMES) -> None:
    """Raises ValueError for a name outside `names` or a bad value."""
    for name, value in changes.items():
        if name not in names:
            hint = " (it is process-wide: use configure)" if name in NAMES else ""
            raise ValueError(f"expected a setting among {', '.join(names)}, got {name!r}{hint}")
        if not _RULES[name].allows(value):
            raise ValueError(f"{name} must be {_RULES[name].accepted}, got {value!r}")


def _from_environment() -> Settings:
    values: dict[str, Any] = {}
    for name, rule in _RULES.items():
        variable = f"PRIMCACHE_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            try:
                values[name] = rule.parse(text)
                validate(values)
            except ValueError:
                message = f"{variable} ({name}) must be {rule.accepted}, got {text!r}"
                raise ValueError(message) from None
    return Settings(**values)


class Override:
    """Changes on top of the process's settings, which may themselves change meanwhile."""

    def __init__(self, changes: Mapping[str, Any]) -> None:
        self.changes = changes
        self.mask = sum(sum(_BITS[name].values()) for name in changes)
        self.bits = sum(_BITS[name].get(value, 0) for name, value in changes.items())
        self._merged: tuple[Settings, Settings] | None = None

    def settings(self) -> Settings:
        base, merged = process, self._merged
        if merged is None or merged[0] is not base:
            merged = self._merged = base, replace(base, **self.changes)
        return merged[1]


process = _from_environment()
local: ContextVar[Override | None] = ContextVar("primcache_override", default=None)


def current() -> Settings:
    """The settings in force for this thread or task."""
    override = local.get()
    return process if override is None else override.settings()
