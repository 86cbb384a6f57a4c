"""The ways to run a model that the model benchmark compares, all on equal threads."""

import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import primcache
from bench import exports
from bench.harness import our_instructions
from bench.workloads import Run, Workload


class Running(NamedTuple):
    run: Run
    instructions: Callable[[], str] = our_instructions
    """What it says of its instruction set, once it has run."""


def silence_telemetry() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO uses its stub


def _eager(workload: Workload) -> Running:
    return Running(workload.load(), torch.backends.cpu.get_cpu_capability)


def _inductor(workload: Workload) -> Running:
    from torch._inductor import config, cpu_vec_isa

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()  # so that it starts empty
    config.freezing = True
    model = torch.compile(workload.load(), dynamic=True)
    return Running(model, lambda: str(cpu_vec_isa.pick_vec_isa()))


def _take_torchs_threads() -> int:
    """Or else its pool, woken by the work around a request, would spin on the peer's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    return threads


def _onnx_runtime(workload: Workload, is_int8: bool = False) -> Running:
    import onnxruntime

    path = str(exports.onnx(workload, is_int8))
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _take_torchs_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return Running(run, lambda: "chosen at run time, and not reported")


def _openvino(workload: Workload, **precision: str) -> Running:
    import openvino

    settings = {
        **precision,
        "INFERENCE_NUM_THREADS": _take_torchs_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(exports.onnx(workload), "CPU", settings)
    request = model.create_infer_request()

    def run(*inputs: Tensor) -> list[Tensor]:
        results = request.infer([tensor.numpy() for tensor in inputs], share_inputs=True)
        return [torch.from_numpy(array) for array in results.to_tuple()]

    def instructions() -> str:
        nodes = model.get_runtime_model().get_ops()
        kernels = " ".join(node.get_rt_info()["primitiveType"].astype(str) for node in nodes)
        return " ".join(sorted(set(re.findall(r"sse\d*|avx\d*|amx|acl", kernels))))

    return Running(run, instructions)


def _optimize(workload: Workload, **options: Any) -> Running:
    return Running(primcache.optimize(workload.load(), **options))


def _backend(workload: Workload) -> Running:
    return Running(torch.compile(workload.load(), backend="primcache", dynamic=True))


def _bfloat16_model(workload: Workload) -> Running:
    """The whole model in bfloat16, as transformers loads many."""
    model = primcache.optimize(workload.load().bfloat16())
    return Running(lambda *xs: model(*(x.bfloat16() if x.is_floating_point() else x for x in xs)))


Engine = Callable[[Workload], Running]

OPTIMIZED, COMPILED = "primcache.optimize", "primcache, compile"
_compiled = partial(_optimize, compile=True)
_INT8 = {"precision": "int8", "freeze": True}

FLOAT32_ENGINES: dict[str, Engine] = {
    "eager": _eager,
    OPTIMIZED: _optimize,
    COMPILED: _compiled,
    f"{COMPILED}, skip_padding": partial(_compiled, skip_padding=True),
    "primcache backend": _backend,
    "Inductor": _inductor,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": partial(_openvino, INFERENCE_PRECISION_HINT="f32"),
}
ENGINES: dict[str, Engine] = {
    **FLOAT32_ENGINES,
    f"{OPTIMIZED}, bfloat16 model": _bfloat16_model,
    f"{COMPILED}, bfloat16": partial(_compiled, precision="bfloat16"),
    "OpenVINO, its default precision": _openvino,
    f"{OPTIMIZED}, int8": partial(_optimize, **_INT8),
    f"{COMPILED}, int8": partial(_compiled, **_INT8),
    f"{COMPILED}, int8, skip_padding": partial(_compiled, **_INT8, skip_padding=True),
    "ONNX Runtime, int8": partial(_onnx_runtime, is_int8=True),
}
