"""An engine in a process of its own, for its cold start, its memory and its thread pool."""

import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from bench import exports
from bench.engines import ENGINES, silence_telemetry
from bench.workloads import Workload

_SETTLE_SECONDS = 0.15
"""Idle thread pools spin for a while, and would slow whichever engine comes next."""

# Every process starts from one that has made these imports, and has computed nothing.
_FORKED = multiprocessing.get_context("forkserver")
_FORKED.set_forkserver_preload(["torch", "transformers.modeling_utils"])


def megabytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) // 1024


def settle() -> None:
    time.sleep(_SETTLE_SECONDS)


def prepare_process(threads: int) -> None:
    silence_telemetry()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)


class Server:
    """What lives in the process."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._idle_megabytes = workload, megabytes("VmRSS")

    def export(self, is_int8: bool) -> None:
        exports.onnx(self._workload, is_int8)

    def start(self, engine: str) -> float:
        """The seconds until its first result, the loading of the model included."""
        start = time.perf_counter()
        self._run, self._instructions = ENGINES[engine](self._workload)
        self.wake()
        return time.perf_counter() - start

    def instructions(self) -> str:
        return self._instructions()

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
        """Above what importing torch and transformers took."""
        return megabytes("VmHWM") - self._idle_megabytes


_residents: list[Any] = []


def _create(recipe: bytes, threads: int, temporary: str) -> None:
    prepare_process(threads)
    tempfile.tempdir = temporary
    _residents.append(pickle.loads(recipe)())


def _ask(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_residents[0], *arguments)


class Worker(ProcessPoolExecutor):
    """Holds what `create` makes. Its temporary files go with it."""

    def __init__(self, create: Callable[[], object], threads: int | None = None) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        # As plain bytes, since torch would send each tensor as shared memory.
        arguments = pickle.dumps(create), threads or torch.get_num_threads(), self._temporary.name
        super().__init__(1, _FORKED, _create, arguments)

    def begin(self, method: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Starts a method of what it holds, and gives what waits for the result."""
        return self.submit(_ask, method, *arguments).result

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.begin(method, *arguments)()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self._temporary.cleanup()
