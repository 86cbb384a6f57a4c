"""exp, log, sqrt and abs."""

from __future__ import annotations

import torch

from primcache.ops.unary import function, inplace_function, unary

EXP = unary(
    "exp",
    torch.exp,
    lambda gradient, result: gradient * result,
    reads="result",
    family="elementwise",
    promotes_integers=True,
)
LOG = unary(
    "log",
    torch.log,
    lambda gradient, input: gradient / input,
    family="elementwise",
    promotes_integers=True,
)
SQRT = unary(
    "sqrt",
    torch.sqrt,
    lambda gradient, result: gradient / (2 * result),
    reads="result",
    family="elementwise",
    promotes_integers=True,
)
ABS = unary(
    "abs",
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
