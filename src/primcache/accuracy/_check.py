"""The check itself: which runs are made, in what order, and what they add up to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from primcache.accuracy._copies import Subject, cast_to, nudge
from primcache.accuracy._layer_costs import costliest_layers
from primcache.accuracy._locate import locate
from primcache.accuracy._references import run_eager, run_golden
from primcache.accuracy._result import Comparison, Result
from primcache.accuracy._rule import Evidence
from primcache.accuracy._run import Candidate, Conditions, Run, run
from primcache.accuracy._tolerance import (
    PRECISIONS,
    Limits,
    Tolerance,
    coarsest,
    last_match,
    limits_of,
    require_precision,
)
from primcache.accuracy._values import identical
from primcache.models.optimization import optimize
from primcache.pytorch.packing import Precision, check_precision

_EXTRA_SAMPLES = 8


def check(
    model: nn.Module,
    inputs: tuple[Any, ...] | Mapping[str, Any],
    candidate: Candidate = optimize,
    training: bool = False,
    dtype: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
    tolerances: Iterable[Tolerance] = (),
    precision: Precision | None = None,
) -> Result:
    """Judges whether a candidate computes a model about as accurately as eager does.

    `inputs` are the positional or the keyword arguments of one call. `candidate` receives a copy
    of the model and returns the callable to be judged. With `training` the model runs in train
    mode, and the loss and every gradient are judged too. `dtype` casts the model and the inputs;
    `autocast` runs the forward pass under `torch.autocast`.

    With `precision`, the default candidate is asked for it, and any other is taken to apply it.
    The result is then judged against eager by the measures that fit a lower precision, and names
    the layers that lose the most.

    The model, the inputs and the random generators are left as they were. A bad argument raises;
    whatever the model or the candidate raises becomes the status ``fail_to_run``.
    """
    table = tuple(tolerances) if isinstance(tolerances, Iterable) else None
    if table is None or not all(isinstance(each, Tolerance) for each in table):
        raise TypeError(f"expected tolerances to be a list of Tolerance, got {tolerances!r}")
    _require(isinstance(model, nn.Module), "model to be a torch.nn.Module", model)
    is_arguments = isinstance(inputs, tuple | list | Mapping)
    _require(is_arguments, "inputs to be a tuple or a dict of arguments", inputs)
    _require(callable(candidate), "candidate to be callable", candidate)
    _require(isinstance(training, bool), "training to be True or False", training)
    require_precision("dtype", dtype, PRECISIONS)
    require_precision("autocast", autocast, (torch.bfloat16, torch.float16))
    check_precision(precision)
    if precision and training:
        raise ValueError("expected no precision in training, which uses the plain weights")
    if precision and candidate is optimize:
        candidate = partial(optimize, precision=precision)

    conditions = Conditions(training, autocast)
    with torch.inference_mode(False):
        try:
            subject = Subject(model, inputs).copy(cast_to(dtype))
        except Exception as error:
            return _failed_to_run("copying the model and its inputs", error)
        try:
            eager, again = run_eager(subject, conditions), run_eager(subject, conditions)
        except Exception as error:
            return _failed_to_run("the eager run", error)
        if lack := _lack_of_evidence(eager, training):
            return Result("fail_to_run", error=lack)
        repeats = _repeatability(eager, again)
        if any(each.rule for each in repeats):
            return Result("nondeterministic", comparisons=repeats)
        return _judge(subject, conditions, candidate, eager, table, precision)


def _require(holds: bool, expected: str, value: object) -> None:
    if not holds:
        raise TypeError(f"expected {expected}, got {type(value).__name__}")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()


def _failed_to_run(stage: str, error: Exception) -> Result:
    return Result("fail_to_run", error=f"{stage} raised {_describe(error)}", exception=error)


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


def _judge(
    subject: Subject,
    conditions: Conditions,
    candidate: Candidate,
    eager: Run,
    table: Sequence[Tolerance],
    lowered: Precision | None,
) -> Result:
    try:
        actual = run(subject.copy(), conditions, candidate)
    except Exception as error:
        return _failed_to_run("the candidate", error)
    try:
        # A lower precision is far from float64 by design, so eager is exact enough for it.
        golden, obstacle = {} if lowered else run_golden(subject, conditions, eager).values, None
    except Exception as error:
        golden, obstacle = {}, _describe(error)

    # Buffers are left out: a model may keep a table in 16 bits and still compute in float32.
    computed_in = (each.dtype for each in subject.tensors(buffers=False))
    precision = coarsest(conditions.autocast, *computed_in)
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
        unneeded_tolerances=_unneeded(table, evidence),
        notes=tuple(_caveats(comparisons, actual, eager)),
    )
    if lowered:
        return _with_layer_costs(result, subject, conditions, lowered)
    if result:
        return result
    try:
        module, notes = locate(
            subject, conditions, candidate, precision, bool(golden), result.failures
        )
    except Exception as error:
        module, notes = None, [f"the search for the first wrong module raised {_describe(error)}"]
    return replace(result, first_module=module, notes=(*result.notes, *notes))


def _with_layer_costs(
    result: Result, subject: Subject, conditions: Conditions, precision: Precision
) -> Result:
    result = replace(result, precision=precision)
    try:
        return replace(result, costliest_layers=costliest_layers(subject, conditions, precision))
    except Exception as error:
        note = f"the search for the costliest layers raised {_describe(error)}"
        return replace(result, notes=(*result.notes, note))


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


def _unneeded(table: Sequence[Tolerance], evidence: Sequence[Evidence]) -> tuple[Tolerance, ...]:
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
