"""Every operator, by name."""

from primcache.core.operator import Operator
from primcache.ops import (
    activations,
    attention,
    binary,
    convolution,
    decoder,
    elementary,
    group_norm,
    interpolation,
    normalization,
    per_channel,
    pooling,
    products,
    recurrent,
    softmax,
    transposed,
)

_POINTWISE = softmax, activations, elementary, binary
_FAMILIES = (
    *_POINTWISE,
    products,
    convolution,
    normalization,
    group_norm,
    attention,
    pooling,
    interpolation,
    transposed,
    per_channel,
    decoder,
    recurrent,
)

OPERATORS: dict[str, Operator] = {op.name: op for family in _FAMILIES for op in family.OPERATORS}
PUBLIC = {name: op for name, op in OPERATORS.items() if op.gradient}
"""Those that have a public function, and a form under ``torch.ops``."""
