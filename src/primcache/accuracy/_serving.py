"""The options of `optimize` that a model is judged with: its own, and those that the check adds."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from primcache.accuracy._run import Candidate
from primcache.models import modules, recognition
from primcache.models.frozen import contents_of
from primcache.models.optimization import optimize, options_of
from primcache.pytorch.arrays import plain
from primcache.pytorch.packing import Precision, check_precision

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(optimize).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


@dataclass(frozen=True)
class Serving:
    options: Mapping[str, Any]
    """Those that differ from `optimize`'s defaults."""
    was_optimized: bool
    other_precisions: Mapping[str, Precision | None]
    """Of the layers in a part that was optimised on its own."""

    @property
    def precision(self) -> Precision | None:
        return self.options.get("precision")

    @property
    def needs_optimize(self) -> bool:
        """A precision alone is one that a candidate of the user's own applies itself."""
        return self.was_optimized or bool(self.options.keys() - {"precision"})

    def apply(self, model: nn.Module) -> nn.Module:
        """Optimises a plain copy of the model."""
        optimize(model, **self.options)
        for name, precision in self.other_precisions.items():
            modules.take(model.get_submodule(name), precision)
        return model

    def around(self, candidate: Candidate) -> Candidate:
        if candidate is optimize:
            return self.apply
        return (lambda model: candidate(self.apply(model))) if self.needs_optimize else candidate


def serving_of(model: nn.Module, given: Mapping[str, Any], training: bool) -> Serving:
    """Raises for options that are unknown, or with which nothing could be judged."""
    if unknown := [name for name in given if name not in _DEFAULTS]:
        raise TypeError(f"expected an option among {', '.join(_DEFAULTS)}, got {unknown[0]!r}")
    given = {name: plain(value) for name, value in given.items() if value is not None}
    check_precision(given.get("precision"))
    if training and "precision" in given:
        raise ValueError("expected no precision in training, which uses the plain weights")
    own = options_of(model)
    precisions = precisions_in(model)
    for name, precision in precisions.items():
        if _is_rounded(getattr(model.get_submodule(name), "weight", None), precision):
            raise ValueError(
                f"expected exact weights to compare with, got a model frozen at {precision}, which "
                f"has only rounded ones: check the plain model with precision={precision!r} and "
                "freeze=True"
            )
    options = {**(own or {}), **given}
    exclude = options.get("exclude", ())
    options["exclude"] = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    if training:
        options["precision"] = None
        if options.get("freeze"):
            raise ValueError("expected no freezing in training: a frozen model takes no gradient")
    options = {name: value for name, value in options.items() if value != _DEFAULTS[name]}
    others = {name: it for name, it in precisions.items() if it != options.get("precision")}
    return Serving(options, own is not None, {} if given or training else others)


def precisions_in(model: nn.Module) -> dict[str, Precision | None]:
    """Of each optimised layer that has a matrix or a filter."""
    return {
        name: module._primcache_precision
        for name, module in model.named_modules()
        if recognition.storage_of(module) and isinstance(module, modules.Optimized)
    }


def _is_rounded(weight: Any, precision: Precision | None) -> bool:
    if not (precision and contents_of(weight)):
        return False
    return bool(weight.dim() == 2 if precision == "int8" else weight.dtype != torch.bfloat16)
