"""How fast are whole models beside eager, Inductor, ONNX Runtime and OpenVINO?

The engines take turns, so that all see the same noise.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench import mkl
from bench.engines import ENGINES, FLOAT32_ENGINES, SKIPPING, conversions_for
from bench.harness import machine, print_table
from bench.worker import Server, Worker, settle
from bench.workloads import PADDED, WORKLOADS, Workload

PEERS = ("ONNX Runtime", "OpenVINO")
ON_ONE_THREAD = ("eager", "primcache.optimize", "primcache backend", *PEERS)


class Result(NamedTuple):
    """None stands for what was not measured."""

    engine: str
    speedup: float
    over_peers: float | None
    accuracy: str
    requests_per_second: float
    first_result_seconds: float
    peak_megabytes: int
    unseen_over_repeat: float | None
    unseen_99th_ms: float | None
    over_one_thread: float | None


HEADER = (
    *("engine", "over eager", "over the faster peer", "accuracy", "requests/s", "first result, s"),
    *("peak MB", "new shapes over their repeat", "99th percentile, ms", "over one thread"),
)


@dataclass
class _Samples:
    worker: Worker
    first_result: float
    answers: np.ndarray
    rounds: list[float] = field(default_factory=list)
    unseen: list[float] = field(default_factory=list)
    unseen_over_repeat: list[float] = field(default_factory=list)

    def over(self, other: "_Samples") -> float:
        return statistics.median(a / b for a, b in zip(other.rounds, self.rounds, strict=True))


def _accuracy(answers: np.ndarray, eagers: np.ndarray, are_logits: bool) -> str:
    ours, theirs = torch.from_numpy(answers).double(), torch.from_numpy(eagers).double()
    if not are_logits:
        return f"cosine {torch.cosine_similarity(ours, theirs).mean():.5f}"
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    return f"KL {abs((theirs.exp() * (theirs - ours)).sum(-1).mean()):.4f}"


def _started(
    workload: Workload, entrants: list[tuple[str, int]], stack: ExitStack
) -> list[_Samples]:
    """The first is eager, whose answer the others must give if they compute in float32."""
    folder, started = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
    conversions = dict.fromkeys(each for name, _ in entrants for each in conversions_for(name))
    with Worker(workload, folder, torch.get_num_threads()) as converter:
        converting = {each: converter.ask(Server.convert, each) for each in conversions}
    for engine, threads in entrants:
        worker = stack.enter_context(Worker(workload, folder, threads))
        seconds = worker.ask(Server.start, engine) + sum(
            map(converting.get, conversions_for(engine))
        )
        started.append(_Samples(worker, seconds, worker.ask(Server.answers)))
        worker.ask(Server.seconds)
        if engine in FLOAT32_ENGINES:
            answers, eagers = started[-1].answers, started[0].answers
            atol = 1e-4 * np.abs(eagers).max()
            np.testing.assert_allclose(answers, eagers, 0, atol, err_msg=engine)
    return started


def measure(workload: Workload, engines: list[str], rounds: int, alone: list[str]) -> list[Result]:
    """`engines` starts with eager. Those in `alone` also run on one thread."""
    entrants = [(name, torch.get_num_threads()) for name in engines] + [(name, 1) for name in alone]
    with ExitStack() as stack:
        started = _started(workload, entrants, stack)
        for _ in range(rounds):
            for each in started:
                settle()
                each.rounds.append(statistics.mean(each.worker.ask(Server.seconds)))
        samples = dict(zip(engines, started, strict=False))
        for index in range(len(workload.unseen)):
            for each in samples.values():
                settle()
                each.worker.ask(Server.wake)
                first, repeat = (each.worker.ask(Server.seconds, index) for _ in range(2))
                each.unseen += first
                each.unseen_over_repeat.append(sum(first) / sum(repeat))
        peaks = {name: each.worker.ask(Server.peak_megabytes) for name, each in samples.items()}

    on_one = dict(zip(alone, started[len(engines) :], strict=True))
    peers = [samples[name] for name in PEERS if name in samples]
    return [
        Result(
            name,
            each.over(samples["eager"]),
            min(map(each.over, peers), default=None),
            _accuracy(each.answers, samples["eager"].answers, workload.gives_logits),
            1 / statistics.median(each.rounds),
            each.first_result,
            peaks[name],
            statistics.median(each.unseen_over_repeat) if each.unseen else None,
            float(np.percentile(each.unseen, 99)) * 1e3 if each.unseen else None,
            each.over(on_one[name]) if name in on_one else None,
        )
        for name, each in samples.items()
    ]


def _applies(engine: str, workload: str) -> bool:
    if engine == SKIPPING:
        return workload in PADDED
    return "int8" not in engine or workload != "ResNet-50"  # no engine's int8 takes convolutions


def main(arguments: list[str] | None = None) -> dict[str, list[Result]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--brief", action="store_true", help="no new shapes, and no single thread")
    parser.add_argument("--mkl-as-on-intel", action="store_true", help=mkl.__doc__)
    chosen = parser.parse_args(arguments)
    print(machine())
    results = {}
    with mkl.as_on_intel() if chosen.mkl_as_on_intel else nullcontext():
        for name in chosen.models:
            torch.manual_seed(0)
            workload = WORKLOADS[name]()
            workload.unseen = [] if chosen.brief else workload.unseen
            engines = [it for it in dict.fromkeys(["eager", *chosen.engines]) if _applies(it, name)]
            alone = [it for it in engines if it in ON_ONE_THREAD and workload.unseen]
            results[name] = measure(workload, engines, chosen.rounds, alone)
            print_table(name, HEADER, results[name])
    return results


if __name__ == "__main__":
    main()
