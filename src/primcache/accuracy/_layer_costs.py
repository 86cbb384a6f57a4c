"""Which layers lose the most at a lower precision: each is lowered alone, and the model run."""

from __future__ import annotations

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from primcache.accuracy import _logits
from primcache.accuracy._copies import Subject
from primcache.accuracy._result import LayerCost
from primcache.accuracy._run import Conditions, run
from primcache.models import modules, recognition
from primcache.models.optimization import restore
from primcache.pytorch.packing import Precision

_MOST_NAMED = 5


def costliest_layers(
    subject: Subject, conditions: Conditions, precision: Precision, spared: Container[str]
) -> tuple[LayerCost, ...]:
    """Takes one forward pass for each module that has a matrix or a filter, but for `spared`."""
    model = restore(subject.copy().model)

    def outputs() -> Mapping[str, Tensor]:
        inputs = Subject(nn.Identity(), subject.inputs).copy().inputs
        return run(Subject(model, inputs), conditions).results

    plain, errors = outputs(), {}
    for name, module, parent in recognition.walk(model):
        if (
            name not in spared
            and recognition.storage_of(module)
            and not recognition.obstacle(module, parent)
        ):
            modules.take(module, precision)
            errors[name] = _error(outputs(), plain)
            restore(module)
    total = sum(errors.values())
    ranked = sorted(errors, key=errors.__getitem__, reverse=True)[:_MOST_NAMED]
    return tuple(LayerCost(name, errors[name] / total) for name in ranked if errors[name] > 0)


def _error(actual: Mapping[str, Tensor], plain: Mapping[str, Tensor]) -> float:
    """Of the logits, or else of all floating-point outputs. Small errors of either kind add up."""
    comparable = {
        name: (actual[name], expected)
        for name, expected in plain.items()
        if expected.is_floating_point() and name in actual and actual[name].shape == expected.shape
    }
    logits = [pair for name, pair in comparable.items() if _logits.are_logits(name, pair[1])]
    if logits:
        errors = [_logits.divergence(*pair) for pair in logits]
    else:
        errors = [_relative_square(*pair) for pair in comparable.values()]
    return float(torch.tensor(errors, dtype=torch.float64).nan_to_num(1e30, 1e30).sum())


def _relative_square(actual: Tensor, expected: Tensor) -> float:
    is_finite = expected.isfinite()
    ours, theirs = actual[is_finite].double(), expected[is_finite].double()
    return ((ours - theirs).square().sum() / theirs.square().sum().clamp_min(1e-300)).item()
