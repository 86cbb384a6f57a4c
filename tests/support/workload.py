"""Calls of every family with torch's answers, for tests that make very many of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import primcache


class Call(NamedTuple):
    """One operator call, which may be repeated from any thread."""

    name: str
    run: Callable[[], torch.Tensor]
    expected: torch.Tensor

    def is_right(self):
        result = self.run()
        return result.shape == self.expected.shape and torch.allclose(
            result, self.expected, rtol=1e-4, atol=1e-4, equal_nan=True
        )


def mixed_calls(rows, columns=24):
    """A call of each kind on random operands. Each row count makes new plans."""
    x, y = torch.randn(2, rows, columns)
    weight, bias = torch.randn(16, columns), torch.randn(16)
    stack = torch.randn(2, columns, 4)
    image, kernel = torch.randn(1, 4, rows + 2, 6), torch.randn(8, 4, 3, 3)
    packed_weight, packed_kernel = primcache.pack(weight), primcache.pack(kernel)
    with_nan = x.clone()
    with_nan[0, 0] = torch.nan

    def add_overlapping():
        buffer = x.clone()
        return primcache.add_(buffer[:, 1:], buffer[:, :-1])

    calls = {
        "softmax": (lambda: primcache.softmax(x), x.softmax(-1)),
        "softmax of columns": (lambda: primcache.softmax(x, 0), x.softmax(0)),
        "softmax in place": (lambda: primcache.softmax_(x.clone()), x.softmax(-1)),
        "softmax of NaN": (lambda: primcache.softmax(with_nan), with_nan.softmax(-1)),
        "relu of NaN in place": (lambda: primcache.relu_(with_nan.clone()), with_nan.relu()),
        "mish": (lambda: primcache.mish(x), F.mish(x)),
        "gelu into out": (lambda: primcache.gelu(x, out=torch.empty_like(x)), F.gelu(x)),
        "mul by a number": (lambda: primcache.mul(x, 0.5 + rows), x * (0.5 + rows)),
        "add of a row": (lambda: primcache.add(x, y[0]), x + y[0]),
        "add with overlap": (add_overlapping, x[:, 1:] + x[:, :-1]),
        "layer norm": (lambda: primcache.layer_norm(x, (columns,)), F.layer_norm(x, (columns,))),
        "matmul": (lambda: primcache.matmul(x, weight.T), x @ weight.T),
        "batched matmul": (lambda: primcache.matmul(x, stack), x @ stack),
        "packed linear": (
            lambda: primcache.linear(x, packed_weight, bias, activation="relu"),
            F.linear(x, weight, bias).relu(),
        ),
        "convolution": (lambda: primcache.conv2d(image, kernel), F.conv2d(image, kernel)),
        "packed convolution": (
            lambda: primcache.conv2d(image, packed_kernel, padding=1),
            F.conv2d(image, kernel, padding=1),
        ),
    }
    return [Call(name, *call) for name, call in calls.items()]
