"""Does a compiled ResNet-18's memory level off, when no image size ever comes again?"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from bench.harness import machine, print_table

STAGES = 10


def _resident_megabytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 // 2**20


@torch.no_grad()
def _stages(count: int) -> Iterator[tuple[int, int]]:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    model = torch.compile(
        transformers.ResNetModel(config).eval(), backend="primcache", dynamic=True
    )
    side, peak = round(count**0.5), 0
    shapes = [(33 + index // side, 33 + index % side) for index in range(count)]
    random.Random(0).shuffle(shapes)
    for done, shape in enumerate(shapes, 1):
        model(torch.ones(1, 3, *shape))
        peak = max(peak, _resident_megabytes())
        if done % (count // STAGES) == 0:
            yield done, peak
            peak = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, default=10_000)
    count = parser.parse_args().sizes
    print(machine())
    print_table("ResNet-18", ["sizes so far", "most MB since the row above"], _stages(count))


if __name__ == "__main__":
    main()
