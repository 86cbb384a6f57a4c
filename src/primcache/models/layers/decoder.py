"""The formulas that ``patterns.py`` finds spelled out in a compiled model."""

from __future__ import annotations

from primcache.models.layers.layer import layer_of
from primcache.ops.decoder import GATE, ROTARY
from primcache.ops.normalization import MODEL_RMS_NORM

LAYERS = tuple(layer_of(op, is_own=True) for op in (MODEL_RMS_NORM, ROTARY, GATE))
rms_norm, rotary, gate = (layer.function for layer in LAYERS)
