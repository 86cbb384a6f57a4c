"""The check itself: its arguments, and what the verdicts on its batches add up to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from primcache.accuracy._batches import combined
from primcache.accuracy._copies import Inputs, Subject, cast_to
from primcache.accuracy._embeddings import Embeddings
from primcache.accuracy._judge import Judged, check_batch, describe, failed_to_run, unneeded
from primcache.accuracy._layer_costs import costliest_layers
from primcache.accuracy._padding import padding_of
from primcache.accuracy._result import Result
from primcache.accuracy._run import Candidate, Conditions
from primcache.accuracy._serving import Serving, precisions_in, serving_of
from primcache.accuracy._tolerance import (
    PRECISIONS,
    Tolerance,
    last_match,
    require_precision,
)
from primcache.models.optimization import optimize, restore
from primcache.pytorch.arrays import plain
from primcache.pytorch.packing import Precision


def check(
    model: nn.Module,
    inputs: tuple[Any, ...] | Mapping[str, Any],
    candidate: Candidate = optimize,
    training: bool = False,
    dtype: torch.dtype | None = None,
    autocast: torch.dtype | None = None,
    tolerances: Iterable[Tolerance] = (),
    precision: Precision | None = None,
    **options: Any,
) -> Result:
    """Judges whether a candidate computes a model about as accurately as eager does.

    `inputs` are the positional or the keyword arguments of one call. `candidate` receives a copy
    of the model and returns the callable to be judged. With `training` the model runs in train
    mode, and the loss and every gradient are judged too. `dtype` casts the model and the inputs;
    `autocast` runs the forward pass under `torch.autocast`.

    With `precision`, the default candidate is asked for it, and any other is taken to apply it.
    The result is then judged against eager by the measures that fit a lower precision, and names
    the layers that lose the most.

    `options` are the other ones of `optimize`, and a model that is optimised already keeps those
    that are not given. Either way, every candidate then receives the copy optimised with them.

    The model, the inputs and the random generators are left as they were. A bad argument raises;
    whatever the model or the candidate raises becomes the status ``fail_to_run``.
    """
    arguments = candidate, training, dtype, autocast, tolerances
    return check_batches(model, [inputs], *arguments, {"precision": precision, **options})


def check_batches(
    model: nn.Module,
    batches: Sequence[Inputs],
    candidate: Candidate,
    training: bool,
    dtype: torch.dtype | None,
    autocast: torch.dtype | None,
    tolerances: Iterable[Tolerance],
    options: Mapping[str, Any],
) -> Result:
    """`check`, with one verdict on more inputs than one call can take."""
    training, dtype, autocast = plain((training, dtype, autocast))
    table = tuple(tolerances) if isinstance(tolerances, Iterable) else None
    if table is None or not all(isinstance(each, Tolerance) for each in table):
        raise TypeError(f"expected tolerances to be a list of Tolerance, got {tolerances!r}")
    _require(isinstance(model, nn.Module), "model to be a torch.nn.Module", model)
    for inputs in batches:
        is_arguments = isinstance(inputs, tuple | list | Mapping)
        _require(is_arguments, "inputs to be a tuple or a dict of arguments", inputs)
    _require(callable(candidate), "candidate to be callable", candidate)
    _require(isinstance(training, bool), "training to be True or False", training)
    require_precision("dtype", dtype, PRECISIONS)
    require_precision("autocast", autocast, (torch.bfloat16, torch.float16))
    serving = serving_of(model, options, training)

    conditions = Conditions(training, autocast)
    judged: list[Judged] = []
    with torch.inference_mode(False):
        for inputs in batches:
            try:
                subject = _plain_copy(Subject(model, inputs), serving).copy(cast_to(dtype))
            except Exception as error:
                return failed_to_run("copying the model and its inputs", error)
            if not judged:
                first, spared = subject, _spared_layers(subject, serving, training)
            within = _with_padding(conditions, subject, serving)
            judged.append(check_batch(subject, within, candidate, table, serving))
            if judged[-1].result.status in ("fail_to_run", "nondeterministic"):
                return replace(judged[-1].result, options=serving.options)
        result = _with_embeddings(combined([each.result for each in judged]), judged, table)
        if serving.precision:
            within = _with_padding(conditions, first, serving)
            result = _with_layer_costs(result, first, within, serving.precision, spared)
    return replace(result, options=serving.options)


def _plain_copy(subject: Subject, serving: Serving) -> Subject:
    """Without what `optimize` did, so that the references are torch's own, at full precision."""
    if not serving.was_optimized:
        return subject
    copy = subject.copy()
    restore(copy.model)
    return copy


def _spared_layers(subject: Subject, serving: Serving, training: bool) -> set[str]:
    """Those that keep their precision. Raises what `optimize` has against the options."""
    if not serving.needs_optimize:
        return set()
    model = serving.apply(subject.copy().model.train(training))
    lowered = {name for name, precision in precisions_in(model).items() if precision}
    return {name for name, _ in model.named_modules()} - lowered


def _with_padding(conditions: Conditions, subject: Subject, serving: Serving) -> Conditions:
    skips = bool(serving.options.get("skip_padding")) and not conditions.training
    return replace(conditions, padding=padding_of(subject), skips_padding=skips)


def _with_embeddings(
    result: Result, judged: Sequence[Judged], table: Sequence[Tolerance]
) -> Result:
    """Neighbours are looked for among the texts of all batches."""
    pairs = [each.embeddings for each in judged if each.embeddings]
    if len(pairs) < len(judged):
        return result
    ours, theirs = (torch.cat(parts) for parts in zip(*pairs, strict=True))
    evidence = Embeddings(ours, theirs, judged[0].precision)
    verdict = evidence.judge(last_match(table, evidence.name, evidence.precision))
    is_needed = verdict.tolerance not in unneeded(table, [evidence])
    needed = [verdict.tolerance] if is_needed else []
    return replace(
        result,
        status="fail_accuracy" if verdict.rule else result.status,
        embeddings=verdict,
        unneeded_tolerances=tuple(it for it in result.unneeded_tolerances if it not in needed),
    )


def _require(holds: bool, expected: str, value: object) -> None:
    if not holds:
        raise TypeError(f"expected {expected}, got {type(value).__name__}")


def _with_layer_costs(
    result: Result, subject: Subject, conditions: Conditions, precision: Precision, spared: set[str]
) -> Result:
    result = replace(result, precision=precision)
    try:
        costs = costliest_layers(subject, conditions, precision, spared)
        return replace(result, costliest_layers=costs)
    except Exception as error:
        note = f"the search for the costliest layers raised {describe(error)}"
        return replace(result, notes=(*result.notes, note))
