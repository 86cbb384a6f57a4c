"""What share of a compiled MiniLM's request goes to checking that its weights are unchanged?"""

import time
from collections.abc import Iterator
from unittest import mock

import torch

from bench.harness import machine, print_table
from bench.workloads import minilm
from primcache.core.front import front

REQUESTS = 200


@torch.no_grad()
def _shares() -> Iterator[tuple[int, float]]:
    model = torch.compile(minilm().load(), backend="primcache", dynamic=True)
    matches, seconds = front.matches_stamp, []

    def timed(*arguments: object) -> bool:
        start = time.perf_counter()
        found = matches(*arguments)
        end = time.perf_counter()
        clock = time.perf_counter() - end  # reading the clock takes about as long as a check
        seconds.append(end - start - clock)
        return found

    for length in (8, 32, 128):
        inputs = torch.randint(1000, (1, length)), torch.ones(1, length).long()
        model(*inputs)
        seconds.clear()
        with mock.patch.object(front, "matches_stamp", timed):
            start = time.perf_counter()
            for _ in range(REQUESTS):
                model(*inputs)
            yield length, 100 * sum(seconds) / (time.perf_counter() - start)


if __name__ == "__main__":
    print(machine())
    print_table("Checking the weights", ["tokens", "% of a request"], _shares())
