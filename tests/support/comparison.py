"""What "torch's answer" means in the tests."""

import math

import torch
from torch.testing._comparison import default_tolerances


def in_float64(value):
    """A tensor as float64, and anything else as it is."""
    return value.double() if isinstance(value, torch.Tensor) else value


def softmax_tolerances(dtype, length, log=False):
    """The bound for rows of a length, as keywords for `assert_matches`.

    Summing a row in float32 may lose one rounding for each element, so both the relative error of
    softmax and the absolute error of its logarithm get ``length * 2**-24`` on top of the defaults.
    Softmax's elements average ``1 / length``, and its absolute tolerance shrinks alike.
    """
    rtol, atol = default_tolerances(dtype)
    summing = length * 2.0**-24
    if log:
        return {"rtol": rtol, "atol": atol + summing}
    limits = torch.finfo(dtype)
    smallest = limits.tiny * limits.eps
    return {"rtol": rtol + summing, "atol": max(atol / max(length, 1), smallest)}


def assert_same_format(actual, eager):
    """Shape, dtype, and the strides that matter: those of dimensions longer than 1."""
    assert actual.shape == eager.shape
    assert actual.dtype == eager.dtype
    if eager.numel():
        longer = [dim for dim, size in enumerate(eager.shape) if size > 1]
        assert [actual.stride(dim) for dim in longer] == [eager.stride(dim) for dim in longer], (
            f"strides {actual.stride()}, but eager has {eager.stride()}"
        )


def are_surely_equal(actual, expected):
    """Spares a slow comparison. ``torch.equal`` lacks the 8-bit floats and complex32."""
    return actual.is_floating_point() and actual.itemsize > 1 and torch.equal(actual, expected)


def assert_matches(actual, eager, exact=None, *, rtol=None, atol=None, check_format=True):
    """Asserts that `actual` is torch's answer.

    NaN and infinities must stand where `eager` has them. Every other element must be close to
    `eager` or to `exact`, the same computation in float64, by default within the tolerances of
    ``torch.testing.assert_close``. A destination keeps its strides: pass ``check_format=False``.
    """
    assert actual.shape == eager.shape
    assert actual.dtype == eager.dtype
    if check_format:
        assert_same_format(actual, eager)
    if not actual.is_floating_point():
        torch.testing.assert_close(actual, eager, equal_nan=True)
        return
    if are_surely_equal(actual, eager):
        return
    default_rtol, default_atol = default_tolerances(actual.dtype)
    rtol = default_rtol if rtol is None else rtol
    atol = default_atol if atol is None else atol
    actual, eager = actual.detach().double(), eager.detach().double()
    exact = eager if exact is None else exact.detach().double()
    right = torch.isclose(actual, eager, rtol, atol, equal_nan=True)
    if right.all():
        return
    right |= torch.isclose(actual, exact, rtol, atol) & eager.isfinite() & actual.isfinite()
    if not right.all():
        wrong = (~right).nonzero()
        index = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {math.prod(actual.shape)} elements differ ({rtol=}, {atol=}); at "
            f"{index}: got {actual[index]}, eager {eager[index]}, float64 {exact[index]}"
        )


def bits(tensor):
    """A copy of a tensor's elements as bytes, in row-major order."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return copy.view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.shape == expected.shape
    assert torch.equal(bits(actual), bits(expected))


def bytes_around(view):
    """A copy of the storage that holds `view`, with the view's own elements zeroed."""
    copy = torch.empty(0, dtype=view.dtype).set_(view.untyped_storage().clone())
    copy.as_strided(view.shape, view.stride(), view.storage_offset()).zero_()
    return copy.view(torch.uint8)
