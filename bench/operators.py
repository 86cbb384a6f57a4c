"""How fast is each softmax, activation and elementwise operator beside eager, on cache hits?"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import primcache
from bench.harness import machine, print_table, seconds_per_call, speedup
from primcache.ops.table import OPERATORS

SOFTMAX_SHAPES = [(12, 128, 128), (512, 512), (12, 197, 197), (32, 32000), (8, 12, 128, 128)]


def _cell(ours: Callable[[], object], eager: Callable[[], object]) -> str:
    """The speed-up, marked ``t`` where the default route hands the call to torch."""
    with primcache.record() as recording:
        ours()
    routed = recording.events[0].outcome == "fallback"
    return f"{speedup(ours, eager):.2f}{' t' if routed else ''}"


def _positive(*shape: int) -> Tensor:
    return torch.rand(shape) + 0.5


def _eager_in_place(name: str) -> Callable[..., Tensor]:
    for space in (Tensor, torch._C._nn):
        if hasattr(space, f"{name}_"):
            return getattr(space, f"{name}_")
    function = getattr(torch, name, None) or getattr(F, name)
    return lambda first, *rest: function(first, *rest, out=first)


def _row(name: str, arity: int, family: str) -> Iterator[str]:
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
        yield _cell(partial(ours, *arguments), partial(eager, *arguments))
    if arity == 2:
        arguments = [sample(400, 512), sample(512)]
        yield _cell(partial(ours, *arguments), partial(eager, *arguments))
    else:
        yield ""

    # Repeated in place, values would drift to infinities or subnormals: both sides reset them.
    source, target = sample(400, 512), torch.empty(400, 512)
    rest = [*(sample(400, 512) for _ in range(arity - 1)), *dim]
    in_place = getattr(primcache, f"{name}_"), _eager_in_place(name)
    yield _cell(*(lambda each=each: each(target.copy_(source), *rest) for each in in_place))


def main() -> None:
    print(machine())
    chosen = sys.argv[1:]
    print_table(
        "Softmax over the last axis",
        ["shape", "elements", "speed-up"],
        (
            (
                "x".join(map(str, shape)),
                f"{scores.numel():,}",
                speedup(partial(primcache.softmax, scores, -1), partial(torch.softmax, scores, -1)),
            )
            for shape in SOFTMAX_SHAPES
            for scores in [torch.randn(shape)]
        ),
    )
    tiny, image = torch.randn(16), torch.randn(4, 21, 64, 64)
    ours, eager = seconds_per_call(
        lambda: primcache.softmax(tiny, -1), lambda: torch.softmax(tiny, -1), rounds=101
    )
    print(f"\n16 elements: {ours * 1e6:.1f} µs, {ours / eager:.2f} times eager's time.")
    middle = _cell(partial(primcache.softmax, image, 1), partial(torch.softmax, image, 1))
    print(f"4x21x64x64 over dim 1: {middle}.")
    print_table(
        "Speed-up over eager (t: routed to torch)",
        ["operator", "205k", "1.5M", "transposed", "with gaps", "row broadcast", "in place"],
        (
            list(_row(name, len(op.operands), op.family))
            for name, op in OPERATORS.items()
            if op.family not in ("dense", "norm") and (not chosen or name in chosen)
        ),
    )


if __name__ == "__main__":
    main()
