"""How fast is transformers' own ``generate``, beside the engines that need a conversion?

Each engine has a process of its own, and they take turns.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import primcache
from bench import exports, llama_cpp, text
from bench.engines import COMPILED, OPTIMIZED
from bench.harness import machine, our_instructions, print_table, ratio, rounds_for
from bench.worker import Worker, settle
from bench.workloads import pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 16, 48
WHOLE_GRAPH, LLAMA_CPP_8_BITS = "primcache backend, whole graph", "llama.cpp, Q8_0"

Answer = tuple[float, list[int] | None]
"""The seconds of a request, and its new tokens if they mean anything."""


class Decoder(NamedTuple):
    request: Callable[[], Answer]
    instructions: Callable[[], str] = our_instructions


def load() -> Any:
    return pretrained(transformers.AutoModelForCausalLM, MODEL)


def _timed(generate: Callable[[], list[int]]) -> Answer:
    start = time.perf_counter()
    tokens = generate()
    return time.perf_counter() - start, tokens


def _generate(model: Any, prompt: list[int]) -> Callable[[], Answer]:
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    batch = torch.tensor([prompt])
    return partial(_timed, lambda: model.generate(batch, **options)[0, len(prompt) :].tolist())


def _eager(prompt: list[int]) -> Decoder:
    return Decoder(_generate(load(), prompt), torch.backends.cpu.get_cpu_capability)


def _optimize(prompt: list[int], dtype: torch.dtype = torch.float32, **options: Any) -> Decoder:
    return Decoder(_generate(primcache.optimize(load().to(dtype), **options), prompt))


def _whole_graph(prompt: list[int]) -> Decoder:
    model = load()
    model.forward = torch.compile(model.forward, backend="primcache", dynamic=True)
    return Decoder(_generate(model, prompt))


def _for_ctranslate2(dtype: str) -> str:
    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(MODEL).convert(str(folder), quantization=dtype, force=True)

    return str(exports.kept(f"{MODEL} CTranslate2 {dtype}", convert))


def _ctranslate2(prompt: list[int], dtype: str) -> Decoder:
    import ctranslate2

    path, threads = _for_ctranslate2(dtype), torch.get_num_threads()
    generator = ctranslate2.Generator(path, compute_type=dtype, intra_threads=threads)
    words = transformers.AutoTokenizer.from_pretrained(MODEL).convert_ids_to_tokens(prompt)
    lengths = {"min_length": NEW_TOKENS, "max_length": NEW_TOKENS}

    def generate() -> list[int]:
        (result,) = generator.generate_batch([words], include_prompt_in_result=False, **lengths)
        return result.sequences_ids[0]

    def instructions() -> str:
        """It tells only its log, as it loads its first model."""
        program = f"import ctranslate2; ctranslate2.Generator({path!r})"
        log = subprocess.check_output(
            [sys.executable, "-c", program],
            env={**os.environ, "CT2_VERBOSE": "1"},
            stderr=subprocess.STDOUT,
            text=True,
        )
        return " ".join(re.findall(r"Selected ISA: (\w+)", log))

    return Decoder(partial(_timed, generate), instructions)


def _for_llama_cpp(dtype: str) -> Path:
    def convert(folder: Path) -> None:
        llama_cpp.convert(load(), folder / "model.gguf", dtype == "int8")

    return exports.kept(f"{MODEL} GGUF {dtype}", convert) / "model.gguf"


def _llama_cpp(prompt: list[int], dtype: str) -> Decoder:
    context = llama_cpp.Context(_for_llama_cpp(dtype), torch.get_num_threads())
    batches = [prompt, *[prompt[-1:]] * (NEW_TOKENS - 1)]  # the last new token is not fed back
    return Decoder(lambda: (context.seconds(batches), None), context.instructions)


ENGINES: dict[str, Callable[[list[int]], Decoder]] = {
    "eager": _eager,
    OPTIMIZED: _optimize,
    COMPILED: partial(_optimize, compile=True),
    WHOLE_GRAPH: _whole_graph,
    "CTranslate2": partial(_ctranslate2, dtype="float32"),
    "llama.cpp": partial(_llama_cpp, dtype="float32"),
    f"{COMPILED}, bfloat16 model": partial(_optimize, dtype=torch.bfloat16, compile=True),
    f"{COMPILED}, int8": partial(_optimize, precision="int8", freeze=True, compile=True),
    "CTranslate2, int8": partial(_ctranslate2, dtype="int8"),
    LLAMA_CPP_8_BITS: partial(_llama_cpp, dtype="int8"),
}


class _Server:
    def export(self) -> None:
        for dtype in ("float32", "int8"):
            _for_ctranslate2(dtype)
            _for_llama_cpp(dtype)

    def start(self, engine: str, prompt: list[int]) -> Answer:
        """Its seconds include loading, and any tracing."""
        start = time.perf_counter()
        self._decoder = ENGINES[engine](prompt)
        _, tokens = self._decoder.request()
        return time.perf_counter() - start, tokens

    def seconds(self) -> float:
        return self._decoder.request()[0]

    def instructions(self) -> str:
        return self._decoder.instructions()


def _agreement(tokens: list[int] | None, eagers: list[int]) -> str:
    if tokens is None:
        return ""
    same = [ours == theirs for ours, theirs in zip(tokens, eagers, strict=True)]
    return str([*same, False].index(False))


def _rows(engines: list[str], budget: float) -> list[list[Any]]:
    prompt = text.tokens(MODEL)[:PROMPT_TOKENS].tolist()
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(_Server)) for name in engines}
        first = {name: each.ask(_Server.start, name, prompt) for name, each in workers.items()}
        seconds: dict[str, list[float]] = {name: [] for name in workers}
        for _ in rounds_for(budget):
            for name, worker in workers.items():
                settle()
                seconds[name].append(worker.ask(_Server.seconds))
        others = [seconds.get(other) for other in ("eager", WHOLE_GRAPH, LLAMA_CPP_8_BITS)]
        return [
            [
                name,
                NEW_TOKENS / statistics.median(times),
                *(other and ratio(other, times) for other in others),
                first[name][0],
                _agreement(first[name][1], first["eager"][1]),
                workers[name].ask(_Server.instructions),
            ]
            for name, times in seconds.items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seconds", type=float, default=30, help="for rounds; 0 gives one round")
    parser.add_argument("--export", action="store_true", help="only make the peers' files")
    chosen = parser.parse_args()
    print(machine())
    with Worker(_Server) as exporter:
        exporter.ask(_Server.export)
    if not chosen.export:
        header = [
            *("engine", "tokens/s", "over eager", "over the whole graph", "over llama.cpp's Q8_0"),
            *("first result, s", "first tokens that are eager's", "instructions"),
        ]
        engines = list(dict.fromkeys(["eager", *chosen.engines]))
        print_table(MODEL, header, _rows(engines, chosen.seconds))


if __name__ == "__main__":
    main()
