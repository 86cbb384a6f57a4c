"""The table of a model's layers, from which `optimize` and the compile backend both work."""

from primcache.models.layers import (
    activations,
    arithmetic,
    attention,
    convolution,
    decoder,
    linear,
    norm,
    per_channel,
    pooling,
    recurrent,
    transformer,
    transposed,
)
from primcache.models.layers.layer import Layer

_KINDS = (
    linear,
    convolution,
    norm,
    attention,
    pooling,
    per_channel,
    transposed,
    activations,
    arithmetic,
    decoder,
    recurrent,
    transformer,
)

LAYERS: dict[object, Layer] = {layer.function: layer for kind in _KINDS for layer in kind.LAYERS}
"""By the function that stands for each in a graph."""

FORWARDS = {name: forward for layer in LAYERS.values() for name, forward in layer.modules.items()}
"""For each class that `optimize` takes, by its full name, what its ``forward`` becomes."""

CHECKS = {name: layer.is_intact for layer in LAYERS.values() for name in layer.modules}
"""For the same classes, any condition that a module must meet on each call."""

STORAGES = {name: storage for layer in LAYERS.values() for name, storage in layer.storage.items()}
"""For those whose ``weight`` is packed, how that is stored."""

TRACED = {name: traced for layer in LAYERS.values() for name, traced in layer.traced.items()}
"""For the classes that need it, what Dynamo traces in the place of ``forward``."""

TAKE_ANY_CALL = {
    name for layer in LAYERS.values() if layer.takes_any_call for name in layer.modules
}

RECOGNISERS = {
    name: layer.recognises
    for layer in LAYERS.values()
    if layer.recognises
    for name in layer.modules
}
"""For the entries of `FORWARDS` that name no class, which classes they stand for."""
