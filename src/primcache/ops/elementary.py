"""exp, log, sqrt and abs."""

from __future__ import annotations

import torch

from primcache.ops.arguments import SMALLEST_NORMAL
from primcache.ops.unary import Eltwise, function, inplace_function, unary
from primcache.runtime import library
from primcache.runtime.program import Algorithm, Guard


def _exp() -> Eltwise:
    onednn = library.loaded()
    # Without fused multiply-add, oneDNN's range reduction is too coarse for large results.
    lacks_fma = onednn is not None and onednn.isa in ("sse41", "avx")
    return Eltwise(Algorithm("eltwise_exp"), Guard(high=16) if lacks_fma else Guard(flagged=True))


EXP = unary(
    "exp",
    _exp,
    torch.exp,
    lambda gradient, result: gradient * result,
    reads="result",
    family="elementwise",
    promotes_integers=True,
)
LOG = unary(
    "log",
    # oneDNN takes a subnormal number's exponent at face value.
    Eltwise(Algorithm("eltwise_log"), Guard(tiny=SMALLEST_NORMAL), "without avx512"),
    torch.log,
    lambda gradient, input: gradient / input,
    family="elementwise",
    promotes_integers=True,
)
SQRT = unary(
    "sqrt",
    Eltwise(Algorithm("eltwise_sqrt")),
    torch.sqrt,
    lambda gradient, result: gradient / (2 * result),
    reads="result",
    family="elementwise",
    promotes_integers=True,
)
ABS = unary(
    "abs",
    Eltwise(Algorithm("eltwise_abs"), slower="in place"),
    torch.abs,
    lambda gradient, input: gradient * input.sgn(),
    family="elementwise",
    casts_result=False,
)
OPERATORS = (EXP, LOG, SQRT, ABS)

exp, exp_ = function(EXP), inplace_function(EXP)
log, log_ = function(LOG), inplace_function(LOG)
sqrt, sqrt_ = function(SQRT), inplace_function(SQRT)
abs, abs_ = function(ABS), inplace_function(ABS)
