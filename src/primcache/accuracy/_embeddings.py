"""Embeddings are judged by what a search does with them: which texts they find near each other."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from primcache.accuracy._padding import CACHES, Padding
from primcache.accuracy._result import Comparison
from primcache.accuracy._tolerance import Tolerance, limits_of

_MOST_NEIGHBOURS = 10
_TIE = 1e-4
"""Texts whose cosines to another in eager are this close count as the same neighbour."""
_ROWS_AT_ONCE = 256


def pooled(outputs: Mapping[str, Tensor], padding: Padding | None) -> Tensor | None:
    """An encoder's embedding of each text: its own, or else the mean over the text's positions."""
    if (own := outputs.get("output.sentence_embedding")) is not None:
        return own.double() if own.dim() == 2 else None
    states = outputs.get("output.last_hidden_state")
    is_decoder = any(part in name for name in outputs for part in (*CACHES, "encoder_last"))
    if is_decoder or states is None or padding is None or states.shape[:-1] != padding.kept.shape:
        return None
    kept = padding.kept[..., None]
    return states.double().where(kept, 0).sum(1) / kept.sum(1).clamp_min(1)


class Embeddings:
    """What was measured of them, from which `judge` gives a verdict under any tolerance."""

    name = "embeddings"

    def __init__(self, actual: Tensor, eager: Tensor, precision: torch.dtype) -> None:
        self.precision = precision
        # Where eager has no direction there is none to keep. The tensor's own rules judge those.
        has_direction = eager.isfinite().all(1) & eager.any(1)
        ours, theirs = (nn.functional.normalize(it[has_direction]) for it in (actual, eager))
        cosines = (ours * theirs).sum(1).nan_to_num(0)
        self._figures = {"texts": len(ours), "cosine": min(cosines.tolist(), default=1.0)}
        # With most texts as neighbours, any order would keep them.
        if (count := min(_MOST_NEIGHBOURS, (len(ours) - 1) // 2)) > 0:
            kept = _share_kept(ours, theirs, count)
            self._figures |= {"neighbours": count, "neighbours_kept": kept}

    def judge(self, tolerance: Tolerance | None = None) -> Comparison:
        limits, figures = limits_of(tolerance), self._figures
        rule, message = None, ""
        if (cosine := figures["cosine"]) < limits.cosine:
            rule = "cosine"
            message = (
                f"expected each to have a cosine of at least {limits.cosine:g}, got {cosine:g}"
            )
        elif (kept := figures.get("neighbours_kept", 1)) < limits.neighbours:
            rule = "neighbours"
            message = f"expected {limits.neighbours:.0%} of the nearest neighbours, got {kept:.1%}"
        return Comparison(self.name, rule, message, figures, tolerance)


def _share_kept(ours: Tensor, theirs: Tensor, count: int) -> float:
    kept = 0
    for rows in torch.arange(len(ours)).split(_ROWS_AT_ONCE):
        found, true = (
            (each[rows] @ each.T).scatter(1, rows[:, None], -torch.inf) for each in (ours, theirs)
        )
        farthest = true.topk(count).values[:, -1:]
        kept += int((true.gather(1, found.topk(count).indices) >= farthest - _TIE).sum())
    return kept / (count * len(ours))
