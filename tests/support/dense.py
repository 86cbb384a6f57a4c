"""References and error bounds for products, convolutions and layer norm."""

import copy
import math
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.comparison import assert_same_format, in_float64
from support.outcomes import onednn_runs
from torch.testing._comparison import default_tolerances

import primcache
from primcache.core.front import front
from primcache.ops import fusion
from primcache.pytorch import compat, dispatch

ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "leaky_relu", "elu", "gelu", "silu")},
    **{name: getattr(F, name) for name in ("mish", "softplus", "hardswish", "hardsigmoid")},
    "hardtanh": F.hardtanh,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu_tanh": lambda input: F.gelu(input, approximate="tanh"),
}
assert ACTIVATIONS.keys() == fusion.ACTIVATIONS.keys()
SPECIALS = [math.nan, math.inf, -math.inf, 5e37, -3e38, 1e20, -1e20, 100.0, -100.0, 1e-40]
STEEPEST_SLOPE = 1.5
"""Of any activation: hardswish has it, at 3."""

DTYPES = list(filter(onednn_runs, (torch.float32, torch.bfloat16, torch.float16)))
dtypes = st.sampled_from(DTYPES)
activations = st.none() | st.sampled_from(sorted(ACTIVATIONS))
sides = st.integers(1, 5) | st.sampled_from([7, 8, 16, 17, 33, 64, 65])


def by_torch(name, *operands, activation=None, residual=None, **options):
    result = (getattr(F, name, None) or getattr(torch, name))(*operands, **options)
    result = result if residual is None else result + residual
    return ACTIVATIONS[activation](result) if activation else result


def _converted(convert, operands, options):
    return map(convert, operands), {key: convert(value) for key, value in options.items()}


def _size(value):
    if isinstance(value, torch.Tensor):
        return value.double().abs()
    return abs(value) if isinstance(value, int | float) else value


def assert_within(actual, exact, rounding):
    """Asserts that `actual` is `exact`, but for `rounding` on top of the dtype's tolerances."""
    rtol, atol = default_tolerances(actual.dtype)
    excess = (actual.double() - exact).abs() - (atol + rtol * exact.abs() + rounding)
    assert (excess <= 0).all(), f"{excess.max()} beyond the bound"


def assert_product(actual, name, *operands, length, check_format=True, **options):
    """Asserts the bound for finite sums of `length` products, against float64.

    Each term, the bias and the residual may cost one float32 rounding of the sum of all the
    terms' magnitudes: ``(length + 2) * 2**-24 * (|input| @ |weight| + |bias| + |residual|)``.
    """
    values, keywords = _converted(in_float64, operands, options)
    exact = by_torch(name, *values, **keywords)
    values, keywords = _converted(_size, operands, options)
    slope = STEEPEST_SLOPE if keywords.pop("activation", None) else 1
    magnitude = by_torch(name, *values, **keywords)
    assert actual.shape == exact.shape
    assert actual.dtype == operands[0].dtype
    assert_within(actual, exact, slope * (length + 2) * 2.0**-24 * magnitude)
    if check_format:
        options |= {"activation": None, "residual": None}
        assert_same_format(actual, by_torch(name, *operands, **options))


def assert_same_specials(actual, expected):
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(actual), kind(expected)), kind.__name__


def misaligned(tensor):
    """A copy whose address is odd."""
    memory = bytearray(tensor.nbytes + 1)
    flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=1, count=tensor.numel())
    assert flat.data_ptr() % 2
    return flat.view(tensor.shape).copy_(tensor)


@contextmanager
def poisoned_results():
    """Results start out as NaN, so that an element that no kernel wrote can't look right."""
    probes = copy.copy(compat.PROBES)
    probes.allocate = lambda *form: compat.allocate(*form).fill_(math.nan)
    front.connect(probes, dispatch.Hooks())
    try:
        yield
    finally:
        front.connect(compat.PROBES, dispatch.Hooks())


def weight_for(packed, weight):
    return primcache.pack(weight) if packed else weight
