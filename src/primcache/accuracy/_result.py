"""What a check found."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from primcache.accuracy._table import render
from primcache.accuracy._tolerance import Tolerance
from primcache.pytorch.tensors import dtype_of

Status = Literal["pass", "fail_accuracy", "nondeterministic", "fail_to_run"]


@dataclass(frozen=True)
class Comparison:
    """The verdict on one tensor."""

    name: str
    rule: str | None = None
    """The first rule that it broke; None if it passed."""
    message: str = ""
    """The expected and the actual value under that rule."""
    figures: Mapping[str, float] = field(default_factory=dict)
    tolerance: Tolerance | None = None
    """The override that it was judged under."""


@dataclass(frozen=True)
class LayerCost:
    name: str
    """As in ``named_modules()``, and so as ``exclude=`` takes it."""
    share: float
    """Of the sum of the errors that each layer causes alone."""


@dataclass(frozen=True)
class Result:
    """True if the candidate passed. ``str(result)`` is a table, and `to_dict` the JSON."""

    status: Status
    method: Literal["fp64", "cosine"] = "fp64"
    method_reason: str | None = None
    """Why no float64 run was possible."""
    comparisons: tuple[Comparison, ...] = field(default=(), repr=False)
    """Every tensor, passed or not: outputs, loss, gradients, then written inputs and buffers."""
    first_module: str | None = None
    """The first module whose output went wrong; ``(model)`` if only the whole model's did."""
    onednn_calls: int = 0
    """The candidate's calls, on any thread, that ran in oneDNN or in primcache's own kernels."""
    fallbacks: Mapping[str, int] = field(default_factory=dict)
    """Its calls that torch computed, by reason."""
    unneeded_tolerances: tuple[Tolerance, ...] = ()
    """Overrides for this precision without which the verdicts would be the same."""
    error: str | None = None
    """For ``fail_to_run``: which run failed, and how."""
    exception: Exception | None = field(default=None, repr=False, compare=False)
    """What that run raised, with its traceback."""
    notes: tuple[str, ...] = ()
    """What weakens the verdict."""
    precision: str | None = None
    """The lower precision that was judged, if any."""
    costliest_layers: tuple[LayerCost, ...] = ()
    """Those that lose the most at that precision, worst first."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Those of `optimize` that the model was judged with, where they are not the default."""
    embeddings: Comparison | None = None
    """The verdict on an encoder's pooled embeddings."""

    @property
    def failures(self) -> list[Comparison]:
        return [each for each in (*self.comparisons, self.embeddings) if each and each.rule]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A stored result may lack the later fields, which then take their defaults."""
        vars(self).update(vars(Result(state["status"])) | state)

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        return render(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Plain values that `json.dumps` takes. A figure that is not finite becomes None."""
        return {
            "version": 1,
            "status": self.status,
            "method": self.method,
            "method_reason": self.method_reason,
            "onednn_calls": self.onednn_calls,
            "fallbacks": dict(self.fallbacks),
            "first_module": self.first_module,
            "error": self.error,
            "failures": [_plain_comparison(each) for each in self.failures],
            "comparisons": [_plain_comparison(each) for each in self.comparisons],
            "unneeded_tolerances": [_plain_tolerance(each) for each in self.unneeded_tolerances],
            "notes": list(self.notes),
            "precision": self.precision,
            "costliest_layers": [asdict(each) for each in self.costliest_layers],
            "options": {k: list(v) if isinstance(v, tuple) else v for k, v in self.options.items()},
            "embeddings": self.embeddings and _plain_comparison(self.embeddings),
        }


def _plain_comparison(comparison: Comparison) -> dict[str, Any]:
    figures = {k: v if math.isfinite(v) else None for k, v in comparison.figures.items()}
    return {
        "name": comparison.name,
        "rule": comparison.rule,
        "message": comparison.message,
        "figures": figures,
        "tolerance": comparison.tolerance and _plain_tolerance(comparison.tolerance),
    }


def _plain_tolerance(tolerance: Tolerance) -> dict[str, Any]:
    values = {each.name: getattr(tolerance, each.name) for each in fields(tolerance)}
    return values | {"dtype": tolerance.dtype and dtype_of(tolerance.dtype).name}
