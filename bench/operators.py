"""How fast is each softmax, activation and elementwise operator beside eager, on cache hits?"""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import primcache
from bench.harness import machine, over_passes, print_table, speedup
from primcache.ops.table import OPERATORS

SOFTMAX_SHAPES = [(12, 128, 128), (512, 512), (12, 197, 197), (32, 32000), (8, 12, 128, 128)]


class _Routed(float):
    """The speed-up of a call that the default route hands to torch."""

    def __format__(self, spec: str) -> str:
        return f"{super().__format__(spec)} t"


def _cell(ours: Callable[[], object], eager: Callable[[], object]) -> float:
    with primcache.record() as recording:
        ours()
    kind = _Routed if recording.events[0].outcome == "fallback" else float
    return kind(speedup(ours, eager))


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


def _softmax() -> Iterator[tuple[str, str, float]]:
    cases = [*((shape, -1) for shape in SOFTMAX_SHAPES), ((4, 21, 64, 64), 1), ((16,), -1)]
    for shape, dim in cases:
        scores = torch.randn(shape)
        calls = (partial(each.softmax, scores, dim) for each in (primcache, torch))
        yield f"{'x'.join(map(str, shape))}, dim {dim}", f"{scores.numel():,}", _cell(*calls)


def main() -> None:
    print(machine())
    chosen = sys.argv[1:]
    print_table("Softmax", ["shape", "elements", "speed-up"], over_passes(_softmax))
    print_table(
        "Speed-up over eager (t: routed to torch)",
        ["operator", "205k", "1.5M", "transposed", "with gaps", "row broadcast", "in place"],
        over_passes(
            lambda: (
                list(_row(name, len(op.operands), op.family))
                for name, op in OPERATORS.items()
                if op.family not in ("dense", "norm") and (not chosen or name in chosen)
            )
        ),
    )


if __name__ == "__main__":
    main()
