"""Finds the first module whose output went wrong, by running everything again with hooks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from primcache.accuracy._copies import Subject
from primcache.accuracy._references import run_eager, run_golden
from primcache.accuracy._result import Comparison
from primcache.accuracy._rule import Evidence
from primcache.accuracy._run import Candidate, Conditions, Trace, run
from primcache.accuracy._values import frozen, identical

_WHOLE_MODEL = "(model)"

_Place = tuple[str, int, int]
"""A module's name, which of its calls, and which of that call's outputs."""


def locate(
    subject: Subject,
    conditions: Conditions,
    candidate: Candidate,
    precision: torch.dtype,
    has_golden: bool,
    failures: Sequence[Comparison],
) -> tuple[str | None, list[str]]:
    """The module's name, if any output is wrong, and notes on the search."""
    traced = replace(conditions, traced=True)
    eager_run = run_eager(subject, traced)
    if all(failure.name.endswith(".grad") for failure in failures):
        return None, _first_in_backward(eager_run.trace, failures)
    eager = _by_place(eager_run.trace)
    golden = _by_place(run_golden(subject, traced, eager_run).trace) if has_golden else {}
    actual = _by_place(run(subject.copy(), traced, candidate).trace)
    places = [place for place in actual if place in eager]

    def is_wrong(place: _Place) -> bool:
        truth = golden.get(place)
        if truth is not None and truth.shape != eager[place].shape:
            truth = None
        return bool(Evidence("", actual[place], eager[place], truth, precision).judge().rule)

    def is_fused(place: _Place, later: list[_Place]) -> bool:
        """A module that does the next ones' work too returns what one of them should."""
        return any(identical(actual[place], actual[each]) and not is_wrong(each) for each in later)

    unseen = {name for name, _, _ in eager} - {name for name, _, _ in actual}
    notes = [f"the outputs of {len(unseen)} modules could not be seen in the candidate."]
    notes = notes if unseen else []
    for index, place in enumerate(places):
        if is_wrong(place) and not is_fused(place, places[index + 1 :]):
            return place[0], notes
    is_output_wrong = any(failure.name.partition(".")[0] == "output" for failure in failures)
    return _WHOLE_MODEL if is_output_wrong else None, notes


def _by_place(trace: Trace) -> dict[_Place, Tensor]:
    calls: Counter[str] = Counter()
    found: dict[_Place, Tensor] = {}
    for name, outputs in trace:
        calls[name] += 1
        found |= {(name, calls[name], i): frozen(output) for i, output in enumerate(outputs)}
    return found


def _first_in_backward(trace: Trace, failures: Sequence[Comparison]) -> list[str]:
    owners = {failure.name.removesuffix(".grad").rpartition(".")[0] for failure in failures}
    name = next((name for name, _ in reversed(trace) if name in owners), None)
    if name is None:
        return []
    return [f"the outputs pass. Going backward, the first wrong gradient is in {name}."]
