"""Every operator, by name."""

from primcache.ops import (
    activations,
    binary,
    convolution,
    elementary,
    normalization,
    products,
    softmax,
)
from primcache.runtime.operator import Operator

OPERATORS: dict[str, Operator] = {
    op.name: op
    for family in (softmax, activations, elementary, binary, products, convolution, normalization)
    for op in family.OPERATORS
}
