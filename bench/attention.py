"""Attention, RMS norm and group norm against eager."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import primcache
from bench.harness import machine, print_table, seconds_per_call

ROUNDS = 9


def _speedup(name: str, *operands: Any, **options: Any) -> float:
    both = (partial(getattr(module, name), *operands, **options) for module in (primcache, F))
    ours, eager = seconds_per_call(*both, rounds=ROUNDS)
    return eager / ours


_attention = partial(_speedup, "scaled_dot_product_attention")


def _many_queries() -> Iterator[list[Any]]:
    for length in (32, 70, 128, 256, 512, 1024, 2048):
        row: list[Any] = [length]
        triangle = torch.ones(length, length, dtype=torch.bool).tril()
        for width in (32, 64):
            heads = 12 if length <= 512 else 4
            operands = torch.randn(3, 1, length, heads, width).transpose(2, 3)
            row += _attention(*operands), _attention(*operands, is_causal=True)
        yield [*row, _attention(*operands, triangle)]


def _one_query() -> Iterator[list[Any]]:
    for heads, shared, width in (12, 12, 32), (12, 12, 64), (9, 3, 64), (32, 8, 128):
        operands = torch.randn(1, heads, 1, width), *torch.randn(2, 1, shared, 1024, width)
        yield [
            f"{heads} on {shared}, width {width}",
            _attention(*operands, enable_gqa=True),
            _attention(*(each.bfloat16() for each in operands), enable_gqa=True),
        ]


def _norms() -> Iterator[list[Any]]:
    def row(name: str, label: str, input: torch.Tensor, second: Any, *parameters: Any) -> list[Any]:
        narrow = [each.bfloat16() for each in parameters]
        return [
            f"`{name}` {'x'.join(map(str, input.shape))}{label}",
            _speedup(name, input, second, *parameters),
            _speedup(name, input.bfloat16(), second, *narrow),
        ]

    for rows, width in (1, 576), (128, 576), (512, 4096):
        yield row("rms_norm", "", torch.randn(rows, width), (width,), torch.randn(width))
    for shape in (1, 320, 32, 32), (8, 64, 56, 56), (2, 512, 7, 7):
        images, parameters = torch.randn(shape), torch.randn(2, shape[1])
        yield row("group_norm", "", images, 32, *parameters)
        images = images.contiguous(memory_format=torch.channels_last)
        yield row("group_norm", ", channels last", images, 32, *parameters)


def main() -> None:
    print(machine())
    many, one = list(_many_queries()), list(_one_query())
    header = ["positions", "width 32", "causal", "width 64", "causal", "causal as a mask"]
    print_table("Attention over eager", header, many)
    print_table("One query against 1,024 keys", ["heads", "float32", "bfloat16"], one)
    ratios = [ratio for row in many for ratio in row[1:5]] + [row[1] for row in one]
    mean = statistics.geometric_mean(ratios)
    print(f"\nIn float32 without a mask: geometric mean {mean:.2f}, least {min(ratios):.2f}")
    print_table("Norms over eager", ["call", "float32", "bfloat16"], _norms())


if __name__ == "__main__":
    main()
