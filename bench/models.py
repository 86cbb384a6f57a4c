"""How fast are whole models beside eager, ONNX Runtime and OpenVINO?

The engines take turns, so that all see the same noise. Results are kept for `bench.summary`.
"""

import argparse
import json
import statistics
import sys
import traceback
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bench import exports, mkl
from bench.engines import COMPILED, ENGINES, FLOAT32_ENGINES, OPTIMIZED
from bench.families import FAMILIES
from bench.harness import machine, print_table, ratio, rounds_for
from bench.worker import Server, Worker, settle
from bench.workloads import TUNED, Workload

WORKLOADS = {**TUNED, **FAMILIES}
RESULTS = exports.KEPT / "results"

PEERS, INT8_PEER = ("ONNX Runtime", "OpenVINO"), "ONNX Runtime, int8"
_FOR_EVERY_MODEL = ("eager", OPTIMIZED, COMPILED, *PEERS)
_INT8 = (f"{COMPILED}, int8", INT8_PEER)
_ALSO = {
    "MiniLM": (f"{OPTIMIZED}, bfloat16 model", *_INT8),
    "MiniLM, padded": (f"{COMPILED}, skip_padding", f"{COMPILED}, int8, skip_padding", *_INT8),
    "distilgpt2": _INT8,
}
_ON_ONE_THREAD = {"MiniLM": (COMPILED, "ONNX Runtime")}


class Result(NamedTuple):
    """None stands for what was not measured."""

    engine: str
    speedup: float
    over_peers: float | None
    """An int8 engine's peer is the one in int8."""
    accuracy: str
    requests_per_second: float
    first_result_seconds: float
    peak_megabytes: int
    unseen_over_repeat: float | None
    unseen_99th_ms: float | None
    over_one_thread: float | None
    instructions: str


HEADER = (
    *("engine", "over eager", "over the faster peer", "accuracy", "requests/s", "first result, s"),
    *("peak MB", "new shapes over their repeat", "99th percentile, ms", "over one thread"),
    "instructions",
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
        return ratio(other.rounds, self.rounds)


def _accuracy(answers: np.ndarray, eagers: np.ndarray, are_logits: bool) -> str:
    ours, theirs = torch.from_numpy(answers).double(), torch.from_numpy(eagers).double()
    if not are_logits:
        return f"cosine {torch.cosine_similarity(ours, theirs, -1).mean():.5f}"
    ours, theirs = ours.log_softmax(-1), theirs.log_softmax(-1)
    return f"KL {abs((theirs.exp() * (theirs - ours)).sum(-1).mean()):.4f}"


def workload_named(name: str) -> Workload:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    workload.name = name
    return workload


def export(workload: Workload, engines: list[str]) -> None:
    """In a process of its own, so that no peer's time or memory includes it."""
    if any(name.startswith(PEERS) for name in engines):
        with Worker(partial(Server, workload)) as exporter:
            exporter.ask(Server.export, INT8_PEER in engines)


def _start(worker: Worker, engine: str, eager: _Samples | None) -> _Samples:
    """An engine that computes in float32 must give eager's answer."""
    samples = _Samples(worker, worker.ask(Server.start, engine), worker.ask(Server.answers))
    if eager and engine in FLOAT32_ENGINES:
        atol = 1e-4 * np.abs(eager.answers).max()
        np.testing.assert_allclose(samples.answers, eager.answers, 0, atol, err_msg=engine)
    return samples


def _time_new_shapes(workload: Workload, entrants: list[_Samples]) -> None:
    for index in range(len(workload.unseen)):
        for each in entrants:
            settle()
            each.worker.ask(Server.wake)
            first, repeat = (each.worker.ask(Server.seconds, index) for _ in range(2))
            each.unseen += first
            each.unseen_over_repeat.append(sum(first) / sum(repeat))


def measure(
    workload: Workload, engines: list[str], seconds: float, alone: list[str]
) -> list[Result]:
    """`engines` starts with eager. Those in `alone` also run on one thread.

    One that fails is shown and left out, and the others are still measured.
    """
    samples: dict[str, _Samples] = {}
    on_one: dict[str, _Samples] = {}
    with ExitStack() as stack:
        for started, names, threads in ((samples, engines, None), (on_one, alone, 1)):
            for name in names:
                worker = stack.enter_context(Worker(partial(Server, workload), threads))
                try:
                    started[name] = _start(worker, name, samples.get("eager"))
                except Exception:
                    if name == "eager":
                        raise
                    print(f"\nFAILED: {name} on {workload.name}\n{traceback.format_exc()}")
        for _ in rounds_for(seconds):
            for each in (*samples.values(), *on_one.values()):
                settle()
                each.rounds.append(statistics.mean(each.worker.ask(Server.seconds)))
        _time_new_shapes(workload, [samples[it] for it in _FOR_EVERY_MODEL if it in samples])
        return [_result(name, samples, on_one.get(name), workload) for name in samples]


def _result(
    name: str, samples: dict[str, _Samples], on_one: _Samples | None, workload: Workload
) -> Result:
    each, eager = samples[name], samples["eager"]
    peers = [samples[it] for it in ([INT8_PEER] if "int8" in name else PEERS) if it in samples]
    return Result(
        name,
        each.over(eager),
        min(map(each.over, peers), default=None),
        _accuracy(each.answers, eager.answers, workload.gives_logits),
        1 / statistics.median(each.rounds),
        each.first_result,
        each.worker.ask(Server.peak_megabytes),
        statistics.median(each.unseen_over_repeat) if each.unseen else None,
        float(np.percentile(each.unseen, 99)) * 1e3 if each.unseen else None,
        each.over(on_one) if on_one else None,
        each.worker.ask(Server.instructions),
    )


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--engines", nargs="+", choices=ENGINES, help="instead of each model's usual ones")
    add("--also", nargs="+", choices=ENGINES, default=[], help="beside them")
    add("--seconds", type=float, default=20, help="for each model's rounds; 0 gives one round")
    add("--brief", action="store_true", help="no new shapes, and no single thread")
    add("--export", action="store_true", help="only make the peers' files")
    add("--mkl-as-on-intel", action="store_true", help=mkl.__doc__)
    return parser.parse_args()


def main() -> int:
    chosen, has_failed = _options(), False
    print(machine())
    with mkl.as_on_intel() if chosen.mkl_as_on_intel else nullcontext():
        for name in chosen.models:
            workload, usual = workload_named(name), (*_FOR_EVERY_MODEL, *_ALSO.get(name, ()))
            engines = list(dict.fromkeys(["eager", *(chosen.engines or usual), *chosen.also]))
            export(workload, engines)
            if chosen.export:
                continue
            alone = [it for it in _ON_ONE_THREAD.get(name, ()) if it in engines]
            if chosen.brief:
                workload.unseen, alone = [], []
            results = measure(workload, engines, chosen.seconds, alone)
            print_table(name, HEADER, results)
            has_failed |= len(results) < len(engines)
            if not (chosen.engines or chosen.mkl_as_on_intel):
                RESULTS.mkdir(parents=True, exist_ok=True)
                (RESULTS / f"{name}.json").write_text(json.dumps(results))
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
