"""Gives every run the same random numbers, and the caller's generators back afterwards."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from primcache.pytorch.compat import TorchDispatchMode

_SEED = 0
_DRAWING_OPERATORS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm"),
    *("bernoulli", "bernoulli_", "uniform_", "normal_", "exponential_", "multinomial"),
}


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Seeds the generators of Python, NumPy, torch's CPU and `device` for the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            random.seed(_SEED)
            np.random.seed(_SEED)
            # torch.manual_seed would also seed devices whose state was not saved.
            torch.default_generator.manual_seed(_SEED)
            for each in accelerators:
                state = torch.Generator(each).manual_seed(_SEED).get_state()
                torch.get_device_module(each).set_rng_state(state, each)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Recorder(TorchDispatchMode):
    """Keeps the random numbers that a run draws.

    Like any dispatch mode, it also sends primcache's own operators to torch.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws: deque[Tensor] = deque()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _DRAWING_OPERATORS:
            self.on_draw(result)
        return result

    def on_draw(self, numbers: Tensor) -> None:
        self.draws.append(numbers.detach().clone())


class Replayer(Recorder):
    """Hands a run the numbers that another drew: one seed gives others in another dtype."""

    def __init__(self, draws: deque[Tensor]) -> None:
        super().__init__()
        self.draws = draws.copy()

    def on_draw(self, numbers: Tensor) -> None:
        if not self.draws or self.draws[0].shape != numbers.shape:
            raise RuntimeError("it draws other random numbers than eager does")
        numbers.copy_(self.draws.popleft())
