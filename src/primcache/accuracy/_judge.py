"""The runs that are made on one batch of inputs, and the verdict on each of its tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from primcache.accuracy._copies import Subject, nudge
from primcache.accuracy._embeddings import Embeddings
from primcache.accuracy._locate import locate
from primcache.accuracy._references import run_eager, run_golden
from primcache.accuracy._result import Comparison, Result
from primcache.accuracy._rule import Evidence
from primcache.accuracy._run import Candidate, Conditions, Run, run
from primcache.accuracy._serving import Serving
from primcache.accuracy._tolerance import (
    Limits,
    Tolerance,
    coarsest,
    last_match,
    limits_of,
)
from primcache.accuracy._values import identical
from primcache.pytorch.packing import Precision

_EXTRA_SAMPLES = 8


class Judged(NamedTuple):
    result: Result
    embeddings: tuple[Tensor, Tensor] | None = None
    """The candidate's and eager's."""
    precision: torch.dtype = torch.float32


def check_batch(
    subject: Subject,
    conditions: Conditions,
    candidate: Candidate,
    table: Sequence[Tolerance],
    serving: Serving,
) -> Judged:
    try:
        eager, again = run_eager(subject, conditions), run_eager(subject, conditions)
    except Exception as error:
        return Judged(failed_to_run("the eager run", error))
    if lack := _lack_of_evidence(eager, conditions.training):
        return Judged(Result("fail_to_run", error=lack))
    repeats = _repeatability(eager, again)
    if any(each.rule for each in repeats):
        return Judged(Result("nondeterministic", comparisons=repeats))
    candidate = serving.around(candidate)
    try:
        actual = run(subject.copy(), conditions, candidate)
    except Exception as error:
        return Judged(failed_to_run("the candidate", error))
    result = _judge(subject, conditions, candidate, actual, eager, table, serving.precision)
    ours, theirs = actual.embeddings, eager.embeddings
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return Judged(result)
    return Judged(result, (ours, theirs), _computed_in(subject, conditions))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()


def failed_to_run(stage: str, error: Exception) -> Result:
    return Result("fail_to_run", error=f"{stage} raised {describe(error)}", exception=error)


def _lack_of_evidence(eager: Run, training: bool) -> str | None:
    if training and not any(name.endswith(".grad") for name in eager.results):
        return "expected a gradient for some parameter or input in training, got none"
    if not (eager.results or eager.written):
        return "expected the model to return or write a tensor, got nothing to compare"
    return None


def _names(first: Run, second: Run) -> list[str]:
    written = first.written | second.written
    state = (name for name in first.state | second.state if name in written)
    return [*(first.results | second.results), *state]


def _repeatability(first: Run, second: Run) -> tuple[Comparison, ...]:
    one, other = first.values, second.values
    return tuple(
        Comparison(name)
        if name in one and name in other and identical(one[name], other[name])
        else Comparison(name, "repeatable", "expected the same values from two eager runs")
        for name in _names(first, second)
    )


def _computed_in(subject: Subject, conditions: Conditions) -> torch.dtype:
    # Buffers are left out: a model may keep a table in 16 bits and still compute in float32.
    return coarsest(conditions.autocast, *(each.dtype for each in subject.tensors(buffers=False)))


def _judge(
    subject: Subject,
    conditions: Conditions,
    candidate: Candidate,
    actual: Run,
    eager: Run,
    table: Sequence[Tolerance],
    lowered: Precision | None,
) -> Result:
    try:
        # A lower precision is far from float64 by design, so eager is exact enough for it.
        golden, obstacle = {} if lowered else run_golden(subject, conditions, eager).values, None
    except Exception as error:
        golden, obstacle = {}, describe(error)

    precision = _computed_in(subject, conditions)
    ours, theirs = actual.values, eager.values
    evidence = [
        Evidence(name, ours.get(name), theirs.get(name), golden.get(name), precision, bool(lowered))
        for name in _names(eager, actual)
        # Compilers give an unused parameter a gradient of zeros, where eager gives it none.
        if name in theirs or not name.endswith(".grad") or ours[name].any()
    ]
    if golden:
        _sample_eager_error(subject, conditions, precision, evidence, table)
    comparisons = tuple(
        each.judge(last_match(table, each.name, each.precision)) for each in evidence
    )
    result = Result(
        "fail_accuracy" if any(each.rule for each in comparisons) else "pass",
        method="fp64" if golden else "cosine",
        method_reason=obstacle,
        comparisons=comparisons,
        onednn_calls=actual.computed_calls,
        fallbacks=actual.stats.fallbacks,
        unneeded_tolerances=unneeded(table, evidence),
        notes=tuple(_caveats(comparisons, actual, eager)),
    )
    if result or lowered:
        return result
    try:
        module, notes = locate(
            subject, conditions, candidate, precision, bool(golden), result.failures
        )
    except Exception as error:
        module, notes = None, [f"the search for the first wrong module raised {describe(error)}"]
    return replace(result, first_module=module, notes=(*result.notes, *notes))


def _sample_eager_error(
    subject: Subject,
    conditions: Conditions,
    precision: torch.dtype,
    evidence: Sequence[Evidence],
    table: Sequence[Tolerance],
) -> None:
    """Measures eager's error again on nudged copies, for as long as some tensor's is too large.

    One run says little about a tensor of few elements, or about gradients behind an activation
    that sits on ReLU's corner: eager may just have been lucky.
    """

    def is_in_doubt(each: Evidence) -> bool:
        verdicts = each.judge(), each.judge(last_match(table, each.name, each.precision))
        return any(verdict.rule in ("rms", "max") for verdict in verdicts)

    for seed in range(_EXTRA_SAMPLES):
        if not (evidence := list(filter(is_in_doubt, evidence))):
            return
        try:
            nudged = subject.copy(nudge(precision, seed))
            eager = run_eager(nudged, conditions)
            golden = run_golden(nudged, conditions, eager).values
        except Exception:
            # A model may refuse nudged values. The verdict then rests on the samples so far.
            return
        for each in evidence:
            each.add_sample(eager.values.get(each.name), golden.get(each.name))


def unneeded(
    table: Sequence[Tolerance], evidence: Sequence[Evidence | Embeddings]
) -> tuple[Tolerance, ...]:
    def is_needed(tolerance: Tolerance) -> bool:
        governed = [e for e in evidence if last_match(table, e.name, e.precision) is tolerance]
        if limits_of(tolerance).is_stricter_than(Limits()):
            return bool(governed)
        return any(each.judge().rule for each in governed)

    precisions = {None, *(each.precision for each in evidence)}
    return tuple(each for each in table if each.dtype in precisions and not is_needed(each))


def _caveats(comparisons: Sequence[Comparison], actual: Run, eager: Run) -> Iterable[str]:
    if not actual.computed_calls:
        yield "primcache computed none of the calls, so this says nothing about its kernels."
    if not torch.equal(actual.generator_state, eager.generator_state):
        yield "the candidate drew other random numbers than eager, so their dropout may differ."
    loose = [
        each.name
        for each in comparisons
        if not each.rule
        and each.figures.get("rms_allowed", -1) >= each.figures.get("golden_rms", 0)
    ]
    if loose:
        yield (
            f"zeros would also pass for {len(loose)} of {len(comparisons)} tensors, such as "
            f"{loose[0]}: their true values are no larger than the error allowed."
        )
