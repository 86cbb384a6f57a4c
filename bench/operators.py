"""How fast is each softmax, activation and elementwise operator beside eager?"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import primcache
from bench.harness import machine, over_passes, print_table, speedup
from primcache.ops.table import OPERATORS

SOFTMAX_SHAPES = [
    *((12, 37, 37), (4096, 10), (12, 128, 128), (12, 131, 131), (8, 32000)),
    *((12, 197, 197), (48, 160, 160), (12, 512, 512)),
]


def _positive(*shape: int) -> Tensor:
    return torch.rand(shape) + 0.5


def _eager_in_place(name: str) -> Callable[..., Tensor]:
    for space in (Tensor, torch._C._nn):
        if hasattr(space, f"{name}_"):
            return getattr(space, f"{name}_")
    function = getattr(torch, name, None) or getattr(F, name)
    return lambda first, *rest: function(first, *rest, out=first)


def _row(name: str, arity: int, family: str) -> Iterator[str | float]:
    yield name
    ours = getattr(primcache, name)
    eager = getattr(
        F if family == "activation" and name not in ("tanh", "sigmoid") else torch, name
    )
    dim = [-1] if family == "softmax" else []
    sample = _positive if name in ("log", "sqrt", "div") else torch.randn
    layouts = (
        lambda: sample(400, 512),
        lambda: sample(3000, 512),
        lambda: sample(512, 400).T,
        lambda: sample(400, 1024)[:, ::2],
    )
    for make in layouts:
        arguments = [*(make() for _ in range(arity)), *dim]
        yield speedup(partial(ours, *arguments), partial(eager, *arguments))
    if arity == 2:
        arguments = [sample(400, 512), sample(512)]
        yield speedup(partial(ours, *arguments), partial(eager, *arguments))
    elif family == "softmax":
        arguments = [sample(400, 512), 0]
        yield speedup(partial(ours, *arguments), partial(eager, *arguments))
    else:
        yield ""

    # Repeated in place, values would drift to infinities or subnormals: both sides reset them.
    source, target = sample(400, 512), torch.empty(400, 512)
    rest = [*(sample(400, 512) for _ in range(arity - 1)), *dim]
    in_place = getattr(primcache, f"{name}_"), _eager_in_place(name)
    yield speedup(*(lambda each=each: each(target.copy_(source), *rest) for each in in_place))


def _softmax() -> Iterator[tuple[str, str, float, float]]:
    cases = [*((shape, -1) for shape in SOFTMAX_SHAPES), ((4, 21, 64, 64), 1), ((16,), -1)]
    for shape, dim in cases:
        scores, ratios = torch.randn(shape), []
        for route in ("fastest", "onednn"):
            primcache.configure(route=route)
            ratios.append(
                speedup(*(partial(each.softmax, scores, dim) for each in (primcache, torch)))
            )
        primcache.configure(route="fastest")
        yield f"{'x'.join(map(str, shape))}, dim {dim}", f"{scores.numel():,}", *ratios


def _masked() -> Iterator[tuple[str, float, float]]:
    for batch, length in ((1, 64), (4, 131), (1, 512)):
        scores = torch.randn(batch, 12, length, length)
        keep = torch.ones(length, length).tril().bool()
        addend, hidden = keep.float().log(), ~keep
        peers = (
            (addend, lambda x=scores, mask=addend: (x * 0.125 + mask).softmax(-1)),
            (
                keep,
                lambda x=scores, mask=hidden: (x * 0.125).masked_fill(mask, -torch.inf).softmax(-1),
            ),
        )
        ratios = (
            speedup(partial(primcache.softmax, scores, scale=0.125, mask=mask), eager)
            for mask, eager in peers
        )
        yield "x".join(map(str, scores.shape)), *ratios


def _first_pass() -> Iterator[tuple[str, float]]:
    """Each call's shape is new. The two take turns at every length."""
    source, target = torch.randn(2, 12 * 300**2)
    forms = {
        "new result": (primcache.softmax, torch.softmax),
        "in place": (primcache.softmax_, _eager_in_place("softmax")),
    }
    for form, functions in forms.items():
        primcache.clear()
        seconds = [0.0, 0.0]
        for length in range(5, 301):
            for side in (length % 2, 1 - length % 2):
                count = 12 * length**2
                scores = target[:count].copy_(source[:count]).view(12, length, length)
                start = time.perf_counter()
                functions[side](scores, -1)
                seconds[side] += time.perf_counter() - start
        yield form, seconds[1] / seconds[0]


def main() -> None:
    print(machine())
    chosen = sys.argv[1:]
    rows = over_passes(_softmax)
    print_table("Softmax", ["shape", "elements", "speed-up", 'route="onednn"'], rows)
    mean = statistics.geometric_mean(row[2] for row in rows[: len(SOFTMAX_SHAPES)])
    print(f"\nGeometric mean over the last axis, from 16k elements up: {mean:.2f}")
    print_table("Scaled and masked", ["shape", "additive", "boolean"], over_passes(_masked))
    print_table("A first pass over 12xLxL", ["form", "speed-up"], over_passes(_first_pass))
    layouts = ["205k", "1.5M", "transposed", "with gaps", "row broadcast, or dim 0", "in place"]
    table = over_passes(
        lambda: (
            list(_row(name, 1 + ("other" in op.operands), op.family))
            for name, op in OPERATORS.items()
            if op.has_inplace_form
            and op.family in ("softmax", "activation", "elementwise")
            and (not chosen or name in chosen)
        )
    )
    print_table("Speed-up over eager", ["operator", *layouts], table)
    cells = [(row[2], f"softmax of {row[0]}") for row in rows[: len(SOFTMAX_SHAPES)]] + [
        (cell, f"{name}, {layout}")
        for name, *row in table
        for cell, layout in zip(row, layouts, strict=True)
        if cell
    ]
    print("\nThe slowest: {:.2f}, for {}.".format(*min(cells)))


if __name__ == "__main__":
    main()
