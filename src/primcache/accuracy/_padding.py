"""Finds a call's padding, and leaves it out of outputs in which it has no defined value."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from primcache.accuracy._copies import Subject
from primcache.accuracy._values import tensors

CACHES = ("cache", "past_key_values")
# Batch, heads, positions and one more dimension, where others have the positions second.
_BY_HEAD = (*CACHES, "attentions")
_OVER_POSITIONS = ("start_logits", "end_logits")
_MASK_FILL = -1e4


class Padding(NamedTuple):
    kept: Tensor
    """Booleans, batch by length."""
    is_encoders: bool
    """Whether a decoder follows, whose positions the mask says nothing of."""

    def left_out_of(self, name: str, output: Tensor) -> Tensor:
        """The kept rows of an output that has one for each position, and any other as it is."""
        if self.is_encoders and "encoder" not in name and "cross_attention_cache" not in name:
            return output
        if name.endswith(_OVER_POSITIONS) and output.shape == self.kept.shape:
            return output.masked_fill(~self.kept, _MASK_FILL)
        is_by_head = output.dim() == 4 and any(part in name for part in _BY_HEAD)
        rows = output.transpose(1, 2) if is_by_head else output
        return rows[self.kept] if rows.dim() > 2 and rows.shape[:2] == self.kept.shape else output


def padding_of(subject: Subject) -> Padding | None:
    """From the argument called ``attention_mask``, however it is passed."""
    model, inputs = subject
    arguments: Any = inputs
    if not isinstance(inputs, Mapping):
        with contextlib.suppress(TypeError, ValueError):  # The run will say what doesn't fit.
            arguments = inspect.signature(model.forward).bind_partial(*inputs).arguments
    named = {name.rpartition(".")[2]: it for name, it in tensors(arguments, "").items()}
    mask = named.get("attention_mask")
    if mask is None or mask.dim() != 2:
        return None
    is_encoders = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    has_decoder = any(name.startswith("decoder_") or name == "labels" for name in named)
    return Padding(mask.cpu() != 0, bool(is_encoders and has_decoder))
