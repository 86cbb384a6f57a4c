"""How fast are whole models beside eager, Inductor, ONNX Runtime and OpenVINO?

Each engine has a process of its own, for its cold start, its memory and its thread pool. They take
turns, so that all see the same noise.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench import mkl
from bench.engines import ENGINES, FLOAT32_ENGINES, SKIPPING, silence_telemetry
from bench.harness import machine, print_table
from bench.workloads import PADDED, WORKLOADS

SETTLE_SECONDS = 0.25
"""Idle thread pools spin for a while, and would slow whichever engine comes next."""


class Result(NamedTuple):
    engine: str
    speedup: float
    accuracy: str
    requests_per_second: float
    first_result_seconds: float
    peak_megabytes: int


@torch.no_grad()
def _worker(workload_name: str, engine: str, pipe: Connection) -> None:
    import transformers

    silence_telemetry()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    workload = WORKLOADS[workload_name]()
    workload.model.eval()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = ENGINES[engine](workload, Path(folder))
        workload.serve(run, workload.requests[0])
        first_result = time.perf_counter() - start
        for _ in range(2):
            answers = [workload.serve(run, request).float() for request in workload.requests]
        pipe.send((first_result, torch.cat(answers).numpy(), workload.gives_logits))
        while pipe.recv():
            start = time.perf_counter()
            for request in workload.requests:
                workload.serve(run, request)
            pipe.send((time.perf_counter() - start) / len(workload.requests))
    pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def _accuracy(answers: np.ndarray, eagers: np.ndarray, are_logits: bool) -> str:
    ours, theirs = torch.from_numpy(answers).double(), torch.from_numpy(eagers).double()
    if not are_logits:
        return f"cosine {torch.cosine_similarity(ours, theirs).mean():.5f}"
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    return f"KL {abs((theirs.exp() * (theirs - ours)).sum(-1).mean()):.4f}"


def measure(workload: str, engines: list[str], rounds: int) -> list[Result]:
    """`engines` starts with eager, whose answer the others must give if they compute in float32."""
    context = multiprocessing.get_context("spawn")
    pipes, first_results, answers = {}, {}, {}
    for engine in engines:
        pipes[engine], theirs = context.Pipe()
        context.Process(target=_worker, args=(workload, engine, theirs)).start()
        theirs.close()
        first_results[engine], answers[engine], are_logits = pipes[engine].recv()
        if engine in FLOAT32_ENGINES:
            atol = 1e-4 * np.abs(answers["eager"]).max()
            np.testing.assert_allclose(answers[engine], answers["eager"], 0, atol, err_msg=engine)

    seconds: dict[str, list[float]] = {engine: [] for engine in engines}
    for _ in range(rounds):
        for engine, pipe in pipes.items():
            time.sleep(SETTLE_SECONDS)
            pipe.send(True)
            seconds[engine].append(pipe.recv())
    results = []
    for engine, pipe in pipes.items():
        pipe.send(False)
        ratios = (a / b for a, b in zip(seconds["eager"], seconds[engine], strict=True))
        rate = 1 / statistics.median(seconds[engine])
        speedup = statistics.median(ratios)
        accuracy = _accuracy(answers[engine], answers["eager"], are_logits)
        results.append(Result(engine, speedup, accuracy, rate, first_results[engine], pipe.recv()))
    return results


def main(arguments: list[str] | None = None) -> dict[str, list[Result]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mkl-as-on-intel", action="store_true", help=mkl.__doc__)
    chosen = parser.parse_args(arguments)
    print(machine())
    results = {}
    with mkl.as_on_intel() if chosen.mkl_as_on_intel else nullcontext():
        for workload in chosen.models:
            engines = [it for it in chosen.engines if it != SKIPPING or workload in PADDED]
            engines = list(dict.fromkeys(["eager", *engines]))
            results[workload] = measure(workload, engines, chosen.rounds)
            header = [
                "engine",
                "speed-up",
                "accuracy",
                "requests/s",
                "first result, s",
                "peak memory, MB",
            ]
            print_table(workload, header, results[workload])
    return results


if __name__ == "__main__":
    main()
