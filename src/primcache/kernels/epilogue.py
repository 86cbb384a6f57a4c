"""What a product or a convolution does to its sums before it stores them."""

from __future__ import annotations

from typing import NamedTuple

from primcache.core.collector import Steps
from primcache.core.dtypes import FLOAT32, DType
from primcache.core.layout import Meta
from primcache.core.primitive import Algorithm, Primitive
from primcache.core.steps import ABSENT, RESULT, Finish, Onednn, Place
from primcache.kernels.pointwise import Function


class Epilogue(NamedTuple):
    has_bias: bool = False
    scale: float = 1.0
    has_residual: bool = False
    activation: Algorithm = Algorithm()

    def finish(self, dtype: DType, activation: Function) -> Finish:
        """As our own kernels take it, with the activation by their name for it."""
        bias = Place(2) if self.has_bias else ABSENT
        return Finish(dtype, RESULT, bias, Place(3) if self.has_residual else ABSENT, *activation)

    def watch(self, steps: Steps) -> None:
        """Has a call repaired if it raised the invalid flag: clamps drop NaN, gelu drops inf."""
        if self.activation.name:
            steps.watch = "decides"

    def sums_for(self, result: Meta) -> Meta:
        """What a kernel must write for `activate`, if the result is to be rounded only once."""
        name, slope, _ = self.activation
        only_clamps = name == "eltwise_clip" or (name == "eltwise_relu" and not slope)
        return result if only_clamps else result._replace(dtype=FLOAT32)

    def activate(self, steps: Steps, place: Place, sums: Meta, threads: int) -> None:
        """Applies the activation in a step of its own, over the dense tensor at `place`."""
        flat = Meta.dense((sums.numel,), sums.dtype)
        eltwise = Primitive("eltwise", threads, flat, flat, algorithm=self.activation)
        steps.add(Onednn(eltwise, place, place))
