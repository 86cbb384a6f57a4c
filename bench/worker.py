"""An engine in a process of its own, for its cold start, its memory and its thread pool."""

import multiprocessing
import pickle
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench.engines import ENGINES, Conversion, silence_telemetry
from bench.workloads import Workload

_SETTLE_SECONDS = 0.15
"""Idle thread pools spin for a while, and would slow whichever engine comes next."""


def _megabytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) // 1024


class Server:
    """What lives in the process."""

    def __init__(self, workload: bytes, folder: Path, threads: int) -> None:
        silence_telemetry()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._workload: Workload = pickle.loads(workload)
        self._folder, self._idle_megabytes = folder, _megabytes("VmRSS")

    def convert(self, conversion: Conversion) -> float:
        start = time.perf_counter()
        conversion(self._workload, self._folder)
        return time.perf_counter() - start

    def start(self, engine: str) -> float:
        """The seconds until its first result, the loading of the model included."""
        start = time.perf_counter()
        self._run = ENGINES[engine](self._workload, self._folder)
        self._workload.serve(self._run, self._workload.requests[0])
        return time.perf_counter() - start

    def answers(self) -> np.ndarray:
        serve, requests = self._workload.serve, self._workload.requests
        return torch.cat([serve(self._run, request).float() for request in requests]).numpy()

    def seconds(self, unseen_pass: int | None = None) -> list[float]:
        """Of each of the usual requests, or of each in one pass of unseen ones."""
        workload, times = self._workload, []
        for request in workload.requests if unseen_pass is None else workload.unseen[unseen_pass]:
            start = time.perf_counter()
            workload.serve(self._run, request)
            times.append(time.perf_counter() - start)
        return times

    def wake(self) -> None:
        """A first request after a pause is slow, whatever its shape."""
        self._workload.serve(self._run, self._workload.requests[0])

    def peak_megabytes(self) -> int:
        """Above what importing torch took."""
        return _megabytes("VmHWM") - self._idle_megabytes


_servers: list[Server] = []


def _create(*arguments: Any) -> None:
    _servers.append(Server(*arguments))


def _ask(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_servers[0], *arguments)


def settle() -> None:
    time.sleep(_SETTLE_SECONDS)


class Worker(ProcessPoolExecutor):
    def __init__(self, workload: Workload, folder: Path, threads: int) -> None:
        # As plain bytes, since torch would send each tensor as shared memory.
        arguments = pickle.dumps(workload), folder, threads
        super().__init__(1, multiprocessing.get_context("spawn"), _create, arguments)

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of its `Server`."""
        return self.submit(_ask, method, *arguments).result()
