"""How fast are the products, convolutions and layer norm beside eager?"""

import random
import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

import primcache
from bench.harness import machine, over_passes, print_table, speedup
from primcache.core.cache import SPARE_PLANS

ROWS = (1, 8, 32, 77, 128, 512)
BERT_LAYERS = ((768, 768), (768, 3072), (3072, 768))
# Inputs, outputs, window, stride, and the input's side for a 224 x 224 image.
RESNET_CONVOLUTIONS = (
    (3, 64, 7, 2, 224),
    (64, 64, 3, 1, 56),
    (64, 256, 1, 1, 56),
    (256, 64, 1, 1, 56),
    (128, 128, 3, 2, 56),
    (256, 512, 1, 2, 56),
    (128, 128, 3, 1, 28),
    (512, 128, 1, 1, 28),
    (256, 256, 3, 1, 14),
    (256, 1024, 1, 1, 14),
    (512, 512, 3, 1, 7),
    (2048, 512, 1, 1, 7),
)


def _linear(packed: bool) -> None:
    ratios = {}
    for inner, columns in BERT_LAYERS:
        weight, bias = torch.randn(columns, inner), torch.randn(columns)
        ours = primcache.pack(weight) if packed else weight
        ratios[f"{inner} to {columns}"] = [
            speedup(partial(primcache.linear, x, ours, bias), partial(F.linear, x, weight, bias))
            for x in (torch.randn(rows, inner) for rows in ROWS)
        ]
    title = f"linear, {'packed' if packed else 'plain'} weight, by row count"
    print_table(title, ["layer", *map(str, ROWS)], ((name, *row) for name, row in ratios.items()))
    mean = statistics.geometric_mean(ratio for row in ratios.values() for ratio in row)
    print(f"\nGeometric mean: {mean:.2f}.")


def _convolutions() -> None:
    rows = []
    for inputs, outputs, window, stride, side in RESNET_CONVOLUTIONS:
        image, weight = (
            torch.randn(shape).contiguous(memory_format=torch.channels_last)
            for shape in ((1, inputs, side, side), (outputs, inputs, window, window))
        )
        rest = (None, stride, window // 2)
        ours = partial(primcache.conv2d, image, primcache.pack(weight), *rest)
        name = f"{inputs} to {outputs}, {window}x{window}, stride {stride}, on {side}x{side}"
        rows.append((name, speedup(ours, partial(F.conv2d, image, weight, *rest))))
    print_table("ResNet-50's convolutions, packed, channels-last", ["layer", "speed-up"], rows)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratio for _, ratio in rows):.2f}.")


def _others() -> Iterator[tuple[str, float]]:
    r = torch.randn
    cases = {
        "layer_norm, 128x768": ("layer_norm", F, (r(128, 768), (768,), r(768), r(768))),
        "matmul, 512x768 by 768x768": ("matmul", torch, (r(512, 768), r(768, 768))),
        "addmm, 512x768 by 768x768": ("addmm", torch, (r(768), r(512, 768), r(768, 768))),
        "bmm, 12x128x64 by 12x64x128": ("bmm", torch, (r(12, 128, 64), r(12, 128, 64).mT)),
        "conv1d, plain, 1x256x1024": ("conv1d", F, (r(1, 256, 1024), r(256, 256, 3))),
        "conv2d, plain, 1x64x56x56": ("conv2d", F, (r(1, 64, 56, 56), r(64, 64, 3, 3))),
        "conv3d, plain, 1x32x8x28x28": ("conv3d", F, (r(1, 32, 8, 28, 28), r(32, 32, 3, 3, 3))),
    }
    for title, (name, space, arguments) in cases.items():
        ours, eager = (partial(getattr(each, name), *arguments) for each in (primcache, space))
        yield title, speedup(ours, eager)


@torch.no_grad()
def _precisions() -> Iterator[tuple[str, float, float]]:
    def layer(precision: str | None) -> torch.nn.Module:
        return primcache.optimize(torch.nn.Linear(768, 3072).eval(), precision=precision)

    plain, *lowered = map(layer, (None, "bfloat16", "int8"))
    for rows in (1, 32, 256):
        input = torch.randn(rows, 768)
        yield str(rows), *(speedup(partial(each, input), partial(plain, input)) for each in lowered)


def _first_pass() -> Iterator[tuple[int, float]]:
    """The time of a pass over 500 new row counts, over that of the same pass again.

    The passes take turns. The second lags so far that it finds no spare plan of the first.
    """
    rows = torch.randn(500, 768)
    weight = primcache.pack(torch.randn(768, 768))
    counts = random.Random(0).sample(range(1, 501), 500)
    lag = [0] * (2 * SPARE_PLANS)

    def seconds(count: int, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats if count else 0):
            primcache.linear(rows[:count], weight)
        return time.perf_counter() - start

    for repeats, rounds in ((1, 15), (24, 1)):
        ratios = []
        for _ in range(rounds):
            primcache.clear()
            primcache.configure(onednn_capacity=0)
            primcache.configure(onednn_capacity=None)
            turns = zip(counts + lag, lag + counts, strict=True)
            times = [(seconds(new, repeats), seconds(old, repeats)) for new, old in turns]
            first, second = map(sum, zip(*times, strict=True))
            ratios.append(first / second)
        yield repeats, statistics.median(ratios)


def main() -> None:
    print(machine())
    _linear(packed=True)
    _linear(packed=False)
    _convolutions()
    print_table("Other dense operators", ["call", "speed-up"], over_passes(_others))
    title = "A model's 768 to 3072 layer, over the same in float32"
    print_table(title, ["rows", "bfloat16", "int8"], over_passes(_precisions))
    header = ["calls for each count", "first pass over second"]
    print_table("500 new row counts through a packed 768x768 linear", header, _first_pass())


if __name__ == "__main__":
    main()
