"""Adds the results on several batches of inputs up to one."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from primcache.accuracy import _logits
from primcache.accuracy._result import Comparison, Result
from primcache.accuracy._table import share_of_limit


def combined(results: Sequence[Result]) -> Result:
    """Each tensor has the verdict of its worst batch. Logits have that of all their rows."""
    by_name: defaultdict[str, list[Comparison]] = defaultdict(list)
    for result in results:
        for comparison in result.comparisons:
            by_name[comparison.name].append(comparison)
    comparisons = tuple(map(_worst, by_name.values()))
    return replace(
        next((result for result in results if not result), results[0]),
        status="fail_accuracy" if any(each.rule for each in comparisons) else "pass",
        comparisons=comparisons,
        onednn_calls=sum(result.onednn_calls for result in results),
        fallbacks=dict(sum((Counter(result.fallbacks) for result in results), Counter[str]())),
        unneeded_tolerances=tuple(
            each
            for each in results[0].unneeded_tolerances
            if all(each in result.unneeded_tolerances for result in results)
        ),
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
    )


def _worst(batches: Sequence[Comparison]) -> Comparison:
    if all("kl_divergence" in each.figures for each in batches):
        return _logits.over_all_rows(batches)
    return max(batches, key=lambda each: (bool(each.rule), share_of_limit(each.figures)))
