"""How fast is transformers' own ``generate``, beside the engines that need a conversion?

Each engine has a process of its own, and they take turns. llama.cpp joins if its ``llama-bench``
is on the PATH.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

import primcache
from bench import llama_cpp, text
from bench.harness import machine, print_table
from bench.worker import settle
from examples.compile_one_block import compile_blocks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 16, 48

Request = Callable[[], tuple[float, list[int] | None]]
"""Gives its seconds, and the new tokens if they mean anything."""


def _model(dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)


def _timed(generate: Callable[[], list[int]]) -> Request:
    def request() -> tuple[float, list[int]]:
        start = time.perf_counter()
        tokens = generate()
        return time.perf_counter() - start, tokens

    return request


def _generating(model: Any) -> Request:
    prompt = text.tokens(MODEL)[None, :PROMPT_TOKENS].clone()
    options = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return _timed(lambda: model.generate(prompt, **options)[0, PROMPT_TOKENS:].tolist())


def _optimize(_: Path, dtype: torch.dtype = torch.float32, **options: Any) -> Request:
    return _generating(primcache.optimize(_model(dtype), **options))


def _backend(_: Path, **options: Any) -> Request:
    model = _model()
    model.forward = torch.compile(
        model.forward, backend="primcache", dynamic=True, options=options or None
    )
    return _generating(model)


def _ctranslate2(folder: Path, dtype: str) -> Request:
    import ctranslate2

    path = ctranslate2.converters.TransformersConverter(MODEL).convert(
        str(folder / f"ctranslate2-{dtype}"), quantization=dtype
    )
    generator = ctranslate2.Generator(
        path, compute_type=dtype, intra_threads=torch.get_num_threads()
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.convert_ids_to_tokens(text.tokens(MODEL)[:PROMPT_TOKENS].tolist())
    options = {
        "min_length": NEW_TOKENS,
        "max_length": NEW_TOKENS,
        "include_prompt_in_result": False,
    }
    return _timed(lambda: generator.generate_batch([prompt], **options)[0].sequences_ids[0])


def _llama_cpp(folder: Path, dtype: str) -> Request:
    path, threads = folder / f"{dtype}.gguf", torch.get_num_threads()
    llama_cpp.convert(_model(), path, dtype == "int8")
    # The last new token is not fed back.
    return lambda: (llama_cpp.seconds(path, PROMPT_TOKENS, NEW_TOKENS - 1, threads), None)


ENGINES: dict[str, Callable[[Path], Request]] = {
    "eager": lambda _: _generating(_model()),
    "primcache.optimize": _optimize,
    "primcache backend": _backend,
    "primcache backend, one block": lambda _: _generating(compile_blocks(_model())),
    "CTranslate2": partial(_ctranslate2, dtype="float32"),
    "llama.cpp": partial(_llama_cpp, dtype="float32"),
    "primcache.optimize, bfloat16 model": partial(_optimize, dtype=torch.bfloat16),
    "primcache.optimize, int8": partial(_optimize, precision="int8"),
    "primcache backend, int8": partial(_backend, precision="int8"),
    "CTranslate2, int8": partial(_ctranslate2, dtype="int8"),
    "llama.cpp, Q8_0": partial(_llama_cpp, dtype="int8"),
}


@cache
def _prepared(engine: str, folder: Path) -> Request:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return ENGINES[engine](folder)


def _serve(engine: str, folder: Path) -> tuple[float, list[int] | None]:
    return _prepared(engine, folder)()


def _start(engine: str, folder: Path) -> tuple[float, Any]:
    """Its seconds include loading, and any conversion or tracing."""
    start = time.perf_counter()
    _, tokens = _serve(engine, folder)
    return time.perf_counter() - start, tokens


def _agreement(tokens: list[int] | None, eagers: list[int]) -> str:
    if tokens is None:
        return ""
    same = [ours == theirs for ours, theirs in zip(tokens, eagers, strict=True)]
    return str([*same, False].index(False))


def main() -> None:
    available = [name for name in ENGINES if llama_cpp.PROGRAM or "llama.cpp" not in name]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=available, default=available)
    parser.add_argument("--rounds", type=int, default=5)
    chosen = parser.parse_args()
    print(machine())
    context = multiprocessing.get_context("spawn")
    pools = {name: ProcessPoolExecutor(1, context) for name in ("eager", *chosen.engines)}
    seconds: dict[str, list[float]] = {name: [] for name in pools}
    with tempfile.TemporaryDirectory() as folder:
        first = {
            name: pool.submit(_start, name, Path(folder)).result() for name, pool in pools.items()
        }
        for _ in range(chosen.rounds):
            for name, pool in pools.items():
                settle()
                seconds[name].append(pool.submit(_serve, name, Path(folder)).result()[0])
    rows = (
        (
            name,
            statistics.median(a / b for a, b in zip(seconds["eager"], times, strict=True)),
            NEW_TOKENS / statistics.median(times),
            first[name][0],
            _agreement(first[name][1], first["eager"][1]),
        )
        for name, times in seconds.items()
    )
    header = [
        "engine",
        "over eager",
        "tokens/s",
        "first result, s",
        "first tokens that are eager's",
    ]
    print_table(MODEL, header, rows)


if __name__ == "__main__":
    main()
