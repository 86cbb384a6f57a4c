"""What does a worker that loads a stored model cost, and how does it bear too few cores?"""

import argparse
import importlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import primcache
from bench import decoding, models
from bench.engines import COMPILED, ENGINES
from bench.harness import machine, print_table, ratio, rounds_for
from bench.worker import Server, Worker, megabytes, settle
from bench.workloads import Run, Workload

_PRECISIONS = {"float32": None, "int8": "int8"}


def _frozen(workload: Workload, precision: str | None) -> Any:
    return primcache.optimize(workload.load(), precision=precision, freeze=True)


def _on_meta(workload: Workload) -> Any:
    with torch.device("meta"):
        return workload.load()


def _stored(workload: Workload, path: Path) -> Run:
    return primcache.load_model(_on_meta(workload), path)


def _onnx_runtime(workload: Workload, precision: str | None) -> Run:
    return ENGINES[models.INT8_PEER if precision else "ONNX Runtime"](workload).run


class _Loader:
    """Imports all that either side needs before anything is counted."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        importlib.import_module("onnxruntime")
        for name in ("optimize", "load_model"):
            getattr(primcache, name)
        _on_meta(workload)

    def store(self, precision: str | None, path: Path) -> None:
        primcache.save_model(_frozen(self._workload, precision), path)

    def costs(self, load: Callable[[Workload], Run]) -> tuple[float, int, int]:
        """Seconds to the first result, and the peak and the private MB after all requests."""
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts from here
        resident, private, start = megabytes("VmRSS"), megabytes("RssAnon"), time.perf_counter()
        run, (first, *others) = load(self._workload), self._workload.requests
        self._workload.serve(run, first)
        seconds = time.perf_counter() - start
        for request in others:
            self._workload.serve(run, request)
        return seconds, megabytes("VmHWM") - resident, megabytes("RssAnon") - private


def _in_new_worker(workload: Workload, *call: Any) -> Any:
    with Worker(partial(_Loader, workload)) as worker:
        return worker.ask(*call)


def _next_logits(run: Any, prompt: Tensor) -> Tensor:
    return run(prompt, logits_to_keep=1).logits


def _loading_row(workload: Workload, name: str, has_peer: bool) -> list[Any]:
    precision, costs = _PRECISIONS[name], partial(_in_new_worker, workload, _Loader.costs)
    # Not in a temporary file system, whose pages count as shared memory.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:
        path = Path(folder, "model.safetensors")
        _in_new_worker(workload, _Loader.store, precision, path)
        size = path.stat().st_size / 2**20
        seconds, peak, private = costs(partial(_stored, path=path))
    from_scratch = costs(partial(_frozen, precision=precision))[0]
    theirs = costs(partial(_onnx_runtime, precision=precision))[1] if has_peer else None
    return [
        *(f"{workload.name}, {name}", round(size), private / size),
        *(seconds, seconds / from_scratch, peak, theirs and peak / theirs),
    ]


def _loading() -> Iterator[list[Any]]:
    prompts = [torch.arange(1000, 1000 + decoding.PROMPT_TOKENS)[None]]
    smol = Workload(decoding.load, prompts, _next_logits, (), (), [], name="SmolLM2-135M")
    yield _loading_row(smol, "int8", has_peer=False)
    for workload in map(models.workload_named, ("MiniLM", "distilgpt2")):
        models.export(workload, [models.INT8_PEER])
        for name in _PRECISIONS:
            yield _loading_row(workload, name, has_peer=True)


def _crowding(budget: float) -> Iterator[list[Any]]:
    """Each arrangement's requests per second in all, over that of one worker on two threads."""
    create = partial(Server, models.workload_named("MiniLM"))
    cores = sorted(os.sched_getaffinity(0))[:2]
    for engine in ("eager", COMPILED):
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker(create, threads)) for threads in (2, 2, 4)]
            for worker in workers:
                worker.submit(os.sched_setaffinity, 0, cores).result()
                worker.ask(Server.start, engine)
                worker.ask(Server.seconds)
            arrangements = workers[:1], workers[2:], workers[:2]
            seconds: list[list[float]] = [[] for _ in arrangements]
            for _ in rounds_for(budget):
                for together, times in zip(arrangements, seconds, strict=True):
                    settle()
                    waits = [worker.begin(Server.seconds) for worker in together]
                    times.append(max(sum(wait()) for wait in waits) / len(together))
        yield [engine, *(ratio(seconds[0], times) for times in seconds[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("loading", "crowding"))
    parser.add_argument("--seconds", type=float, default=8, help="for rounds; 0 gives one round")
    chosen = parser.parse_args()
    print(machine())
    if chosen.only != "crowding":
        header = [
            *("model", "file, MB", "private memory over the file", "first result, s"),
            *("over from_pretrained and optimize", "peak MB", "over ONNX Runtime's"),
        ]
        print_table("A worker that calls load_model", header, _loading())
    if chosen.only != "loading":
        header = ["engine", "four threads", "two workers of two threads"]
        print_table("MiniLM on two cores, over two threads", header, _crowding(chosen.seconds))


if __name__ == "__main__":
    main()
