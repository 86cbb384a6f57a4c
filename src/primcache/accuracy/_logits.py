"""Logits are judged as the distributions that they stand for: adding a constant changes nothing."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from primcache.accuracy._result import Comparison
from primcache.accuracy._tolerance import Limits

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
    kl, top1 = divergence(actual, eager), _agreement(actual, eager)
    rule, message = None, ""
    if not kl <= limits.kl:
        rule, message = "kl", f"expected a KL divergence of at most {limits.kl:g}, got {kl:.3g}"
    elif top1 < limits.top1:
        rule = "top1"
        message = f"expected eager's first choice in {limits.top1:.0%} of rows, got {top1:.1%}"
    figures = {**by_similarity.figures, "kl_divergence": kl, "top1_agreement": top1}
    return replace(by_similarity, rule=rule, message=message, figures=figures)
