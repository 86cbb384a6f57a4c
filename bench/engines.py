"""The ways to run a model that the model benchmark compares, all in float32 on equal threads."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import _pytree

import primcache
from bench.workloads import Run, Workload


def silence_telemetry() -> None:
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO uses its stub


def _inductor(workload: Workload, folder: Path) -> Run:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    from torch._inductor import config

    config.freezing = True
    return torch.compile(workload.model, dynamic=True)


def _export(workload: Workload, folder: Path) -> str:
    path = str(folder / "model.onnx")
    shapes = _pytree.tree_map(
        lambda dims: dict.fromkeys(dims, torch.export.Dim.DYNAMIC),
        workload.dynamic_dims,
        is_leaf=lambda value: isinstance(value, list),
    )
    torch.onnx.export(workload.model, workload.example, path, dynamic_shapes=shapes, verbose=False)
    return path


def _onnx_runtime(workload: Workload, folder: Path) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(
        _export(workload, folder), options, providers=["CPUExecutionProvider"]
    )
    names = [given.name for given in session.get_inputs()]

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return [torch.from_numpy(array) for array in session.run(None, feed)]

    return run


def _openvino(workload: Workload, folder: Path) -> Run:
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(_export(workload, folder), "CPU", settings)
    request = model.create_infer_request()

    def run(*inputs: Tensor) -> list[Tensor]:
        results = request.infer([tensor.numpy() for tensor in inputs], share_inputs=True)
        return [torch.from_numpy(array) for array in results.to_tuple()]

    return run


ENGINES: dict[str, Callable[[Workload, Path], Run]] = {
    "eager": lambda workload, _: workload.model,
    "primcache.optimize": lambda workload, _: primcache.optimize(workload.model),
    "primcache backend": lambda workload, _: torch.compile(
        workload.model, backend="primcache", dynamic=True
    ),
    "Inductor": _inductor,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
}
