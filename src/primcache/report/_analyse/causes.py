"""Findings from the reasons that primcache gives for its own calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from primcache.report._analyse.finding import Finding, counted, leading_sites
from primcache.report._analyse.warmup import new_keys_in_tail
from primcache.report._read.plans import Cause, PlanLog

_FALLBACK_ADVICE = {
    "dtype": "Use float32, or another type that `primcache doctor` lists for this processor.",
    "device": "primcache runs CPU tensors only. Call torch directly for the others.",
    "layout": "Pass strided tensors: .to_dense() a sparse one, .resolve_neg() a negated view.",
    "too-large": "Split the call, so that each tensor has under 2 GiB.",
    "empty": "Nothing to change: there is no work in an empty tensor.",
    "reference-kernel": (
        "oneDNN has only slow code for this call, in any layout. If it has residual= or "
        "activation=, make those calls of their own. Otherwise call torch directly here."
    ),
    "unimplemented": "No kernel takes these arguments. Call torch directly here.",
    "slower": (
        "torch is the faster choice for channels-first images. To pool in oneDNN, pass them as "
        ".to(memory_format=torch.channels_last)."
    ),
    "subclass": "Pass plain tensors if the subclass's behaviour isn't needed here.",
    "tracing": "Expected while tracing. To compile, use torch.compile(backend='primcache').",
    "autograd": (
        "If no gradient is needed, run under torch.inference_mode(), outside any dual_level()."
    ),
    "no-library": "No oneDNN could be loaded. Run `primcache doctor`, which says how to get one.",
}
_OTHER_FALLBACK_ADVICE = "The result is torch's own. Call torch directly here to skip the attempt."
_CHANGE_ADVICE = {
    "layout": "Give the operator one layout, for example with .contiguous().",
    "dtype": "Convert inputs to one data type ahead of the call.",
    "attribute": "Each value of an argument needs its own plan: keep to a few values.",
    "threads": "Set the thread count once, at start-up.",
}
_MANY_CHANGES = 8


def cause_findings(plans: PlanLog) -> Iterator[Finding]:
    """Fallbacks, a disabled cache, and keys that keep changing."""
    settled = new_keys_in_tail(plans.cache).is_quiet and not plans.cache.hides_hits
    for (outcome, op, reason), cause in plans.causes.items():
        calls = counted(cause.cost.count, "call")
        why = f"{reason}: {cause.detail}" if cause.detail else reason
        facts: dict[str, Any] = {"reason": reason, "calls": cause.cost.count}
        if outcome == "fallback":
            kind, summary = "fallback", f"torch computed {calls} of {op} ({why})."
            advice = _FALLBACK_ADVICE.get(reason, _OTHER_FALLBACK_ADVICE)
        elif reason == "disabled":
            kind, summary = "cache-disabled", f"{calls} of {op} ran with the cache turned off."
            advice = "Set PRIMCACHE_CAPACITY above 0; the default is 1024."
            facts.update(setting="PRIMCACHE_CAPACITY", value="1024")
        elif (
            outcome == "miss"
            and reason in _CHANGE_ADVICE
            and cause.cost.count >= _MANY_CHANGES
            and not settled
        ):
            kind, summary = "changing-key", f"{calls} of {op} needed a new plan ({why})."
            advice = _CHANGE_ADVICE[reason]
        else:
            continue
        yield Finding(kind, op, summary, advice, cause.cost.ms, sites_of(cause), facts)


def cause_rows(plans: PlanLog) -> list[dict[str, Any]]:
    """Every operator and reason that kept a call from being a hit, costliest first."""
    ranked = sorted(plans.causes.items(), key=lambda item: -item[1].cost.ms)
    return [
        {
            "outcome": outcome,
            "op": op,
            "reason": reason,
            "calls": cause.cost.count,
            "cost_ms": round(cause.cost.ms, 6),
            "detail": cause.detail,
            "sites": sites_of(cause),
        }
        for (outcome, op, reason), cause in ranked
    ]


def sites_of(cause: Cause) -> list[str]:
    return leading_sites(site for site, _ in cause.sites.most_common())
