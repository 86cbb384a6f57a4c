"""Finds out whether a foreign class is an RMS norm, and how it rounds.

Values alone can't show that a class never clamps or branches, and its words alone don't give the
arithmetic. So it may use no word but an RMS norm's, and must match a style bit for bit.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from types import FunctionType, NoneType
from typing import Any, NamedTuple

import torch
from torch import nn

from primcache.ops.normalization import MODEL_RMS_NORM

_HELPER = "_norm"
_EPSILONS = {"eps", "variance_epsilon"}
_WORDS = {"torch", "weight", "pow", "mean", "rsqrt", _HELPER, *_EPSILONS}
_WORDS |= {"to", "type_as", "dtype", "float", "float32", "float16", "bfloat16"}
_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Spelling(NamedTuple):
    epsilon: str
    """The attribute that holds it."""
    styles: Mapping[tuple[torch.dtype, torch.dtype], str]
    """By the dtypes of the input and the weight. A pair that rounds in another way is missing."""


def spelling_of(cls: Any) -> Spelling | None:
    functions = getattr(cls, "forward", None), getattr(cls, _HELPER, None)
    is_hashable = all(type(it) in (FunctionType, NoneType) for it in functions)
    return _examine(*functions) if is_hashable else None


def has_own_helper(module: nn.Module) -> bool:
    return _HELPER in vars(module)


@functools.lru_cache(maxsize=1024)
def _examine(forward: Any, helper: Any) -> Spelling | None:
    functions = [forward] if helper is None else [forward, helper]
    if not all(map(_is_plain_method, functions)):
        return None
    words = {word for function in functions for word in function.__code__.co_names}
    if not {"rsqrt", "weight"} <= words <= _WORDS or len(words & _EPSILONS) != 1:
        return None
    (epsilon,) = words & _EPSILONS
    stand_in = type("StandIn", (), {"forward": forward, _HELPER: helper})()
    styles = {
        dtypes: style
        for dtypes in itertools.product(_DTYPES, _DTYPES)
        for style in ("llama", "gemma")
        if _matches(stand_in, epsilon, style, *dtypes)
    }
    return Spelling(epsilon, styles) if (torch.float32, torch.float32) in styles else None


def _is_plain_method(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    code = function.__code__
    has_inner_code = any(type(constant) is type(code) for constant in code.co_consts)
    return code.co_argcount == 2 and not (
        code.co_kwonlyargcount or code.co_freevars or has_inner_code
    )


def _matches(
    stand_in: Any, epsilon: str, style: str, dtype: torch.dtype, weight_dtype: torch.dtype
) -> bool:
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    for shape, size, eps in (((2, 3, 4, 24), 30.0, 1e-6), ((5, 40), 0.01, 1e-3)):
        input, weight = (draw(shape) * size).to(dtype), draw(shape[-1]).to(weight_dtype)
        vars(stand_in).update({"weight": weight, epsilon: eps})
        expected = MODEL_RMS_NORM.reference(input, weight, eps, style)
        given = input.clone()
        try:
            actual = stand_in.forward(given)
            if actual.dtype != expected.dtype or not actual.equal(expected):
                return False
        except Exception:  # foreign code, which may need more than the stand-in has
            return False
        if not given.equal(input):
            return False
    return True
