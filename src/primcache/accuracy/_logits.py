"""Logits are judged as the distributions that they stand for: adding a constant changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from primcache.accuracy._result import Comparison
from primcache.accuracy._tolerance import Limits, limits_of

_TIE = 0.1
"""Choices whose logits in eager are this close count as the same."""


def are_logits(name: str, tensor: Tensor | None) -> bool:
    is_named = name.rpartition(".")[2].endswith("logits")
    if tensor is None or not (is_named and tensor.is_floating_point() and tensor.numel()):
        return False
    return tensor.dim() > 0 and tensor.shape[-1] > 1


def divergence(actual: Tensor, eager: Tensor) -> float:
    """The mean KL divergence of the candidate's distributions from eager's, in nats."""
    ours, theirs = (each.double().log_softmax(-1) for each in (actual, eager))
    terms = (theirs.exp() * (theirs - ours)).where(theirs.isfinite(), 0)
    return terms.sum(-1).mean().item()


def _agreement(actual: Tensor, eager: Tensor) -> float:
    chosen = eager.double().gather(-1, actual.argmax(-1, keepdim=True))
    return 1 - (chosen < eager.double().amax(-1, keepdim=True) - _TIE).double().mean().item()


def judge(by_similarity: Comparison, actual: Tensor, eager: Tensor, limits: Limits) -> Comparison:
    """Puts the measures for logits in the place of those for any tensor."""
    rows = eager.numel() // eager.shape[-1]
    return _verdict(
        by_similarity, divergence(actual, eager), _agreement(actual, eager), rows, limits
    )


def over_all_rows(batches: Sequence[Comparison]) -> Comparison:
    """The verdict on several batches' logits. In a small batch, one changed choice says little."""
    rows = sum(each.figures["rows"] for each in batches)
    kl, top1 = (
        sum(each.figures[name] * each.figures["rows"] for each in batches) / rows
        for name in ("kl_divergence", "top1_agreement")
    )
    worst = min(batches, key=lambda each: each.figures["cosine"])
    return _verdict(worst, kl, top1, rows, limits_of(worst.tolerance))


def _verdict(
    by_similarity: Comparison, kl: float, top1: float, rows: float, limits: Limits
) -> Comparison:
    rule, message = None, ""
    if not kl <= limits.kl:
        rule, message = "kl", f"expected a KL divergence of at most {limits.kl:g}, got {kl:.3g}"
    elif top1 < limits.top1:
        rule = "top1"
        message = f"expected eager's first choice in {limits.top1:.0%} of rows, got {top1:.1%}"
    figures = {**by_similarity.figures, "kl_divergence": kl, "top1_agreement": top1, "rows": rows}
    return replace(by_similarity, rule=rule, message=message, figures=figures)
