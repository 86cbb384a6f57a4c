"""The ways to run a model that the model benchmark compares, all on equal threads."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

import primcache
from bench.workloads import Run, Workload

_ONNX, _ONNX_INT8 = "model.onnx", "int8.onnx"


def silence_telemetry() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO uses its stub


def _inductor(workload: Workload, folder: Path) -> Run:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"inductor-{os.getpid()}")
    from torch._inductor import config

    config.freezing = True
    return torch.compile(workload.load(), dynamic=True)


def _export(workload: Workload, folder: Path) -> None:
    path = str(folder / _ONNX)
    shapes = _pytree.tree_map(
        lambda dims: dict.fromkeys(dims, torch.export.Dim.DYNAMIC),
        workload.dynamic_dims,
        is_leaf=lambda value: isinstance(value, list),
    )
    torch.onnx.export(workload.load(), workload.example, path, dynamic_shapes=shapes, verbose=False)


def _quantise(_: Workload, folder: Path) -> None:
    """Dynamic quantisation is meant for transformers' products, not for convolutions."""
    from onnxruntime import quantization

    choices = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"]}
    quantization.quantize_dynamic(folder / _ONNX, folder / _ONNX_INT8, **choices)


def _take_torchs_threads() -> int:
    """Or else its pool, woken by the work around a request, would spin on the peer's cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    return threads


def _onnx_runtime(_: Workload, folder: Path, file: str = _ONNX) -> Run:
    import onnxruntime

    path = str(folder / file)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _take_torchs_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


def _openvino(_: Workload, folder: Path, **precision: str) -> Run:
    import openvino

    settings = {
        **precision,
        "INFERENCE_NUM_THREADS": _take_torchs_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(folder / _ONNX, "CPU", settings)
    request = model.create_infer_request()

    def run(*inputs: Tensor) -> list[Tensor]:
        results = request.infer([tensor.numpy() for tensor in inputs], share_inputs=True)
        return [torch.from_numpy(array) for array in results.to_tuple()]

    return run


def _optimize(workload: Workload, _: Path, **options: Any) -> Run:
    return primcache.optimize(workload.load(), **options)


def _backend(workload: Workload, _: Path, **options: Any) -> Run:
    return torch.compile(
        workload.load(), backend="primcache", dynamic=True, options=options or None
    )


def _bfloat16_model(workload: Workload, _: Path) -> Run:
    """The whole model in bfloat16, as transformers loads many."""
    model = primcache.optimize(workload.load().bfloat16())
    return lambda *inputs: model(*(x.bfloat16() if x.is_floating_point() else x for x in inputs))


Engine = Callable[[Workload, Path], Run]

SKIPPING = "primcache.optimize, skip_padding"
"""Only for workloads that have padding."""
FLOAT32_ENGINES: dict[str, Engine] = {
    "eager": lambda workload, _: workload.load(),
    "primcache.optimize": _optimize,
    SKIPPING: partial(_optimize, skip_padding=True),
    "primcache backend": _backend,
    "Inductor": _inductor,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": partial(_openvino, INFERENCE_PRECISION_HINT="f32"),
}
ENGINES: dict[str, Engine] = {
    **FLOAT32_ENGINES,
    "primcache.optimize, bfloat16 model": _bfloat16_model,
    "primcache backend, bfloat16": partial(_backend, precision="bfloat16"),
    "OpenVINO, its default precision": _openvino,
    "primcache.optimize, int8": partial(_optimize, precision="int8", freeze=True),
    "primcache backend, int8": partial(_backend, precision="int8"),
    "ONNX Runtime, int8": partial(_onnx_runtime, file=_ONNX_INT8),
}

Conversion = Callable[[Workload, Path], None]


def conversions_for(engine: str) -> list[Conversion]:
    """What must have written its files into the folder before an engine starts."""
    if not engine.startswith(("ONNX Runtime", "OpenVINO")):
        return []
    return [_export, _quantise] if engine.endswith("int8") else [_export]
