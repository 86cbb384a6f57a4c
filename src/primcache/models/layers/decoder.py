"""The formulas that ``graph/formulas.py`` finds spelled out in a compiled model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from primcache.core import settings
from primcache.core.operator import Operator
from primcache.models.layers.layer import Layer
from primcache.ops.decoder import GATE, ROTARY
from primcache.ops.normalization import MODEL_RMS_NORM
from primcache.pytorch.dispatch import call


def _layer(op: Operator) -> Layer:
    """Its function takes the operator's operands, and then its attributes."""
    count = len(op.operands)

    def function(*values: Any) -> Tensor:
        # oneDNN has no such kernel, and the model asked for none: this is no fallback.
        if settings.current().keeps_to_onednn:
            return op.reference(*values)
        return call(op, values[:count], values[count:])

    function.__name__ = function.__qualname__ = op.name
    return Layer(function, call=lambda _, *values: (op, values[:count], values[count:]))


LAYERS = tuple(map(_layer, (MODEL_RMS_NORM, ROTARY, GATE)))
rms_norm: Callable[..., Tensor]
rms_norm, rotary, gate = (layer.function for layer in LAYERS)
