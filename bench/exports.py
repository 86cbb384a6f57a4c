"""The peers' files. Each is made once, and kept under ``build/`` until ``make clean``."""

import re
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.utils import _pytree

from bench.workloads import Workload

KEPT = Path(__file__).parents[1] / "build" / "bench"
_ONNX = "model.onnx"


def kept(name: str, make: Callable[[Path], object]) -> Path:
    """The folder that `make` has filled. One that it left half done is never taken for it."""
    folder = KEPT / re.sub(r"\W+", "-", name)
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        make(draft)
        draft.rename(folder)
    return folder


def _export(workload: Workload, folder: Path) -> None:
    export = partial(torch.onnx.export, workload.load(), workload.example, str(folder / _ONNX))
    if workload.is_traced:
        axes = {
            f"input{index}": {dim: f"size{index}_{dim}" for dim in dims}
            for index, dims in enumerate(workload.dynamic_dims)
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # each size's answer is compared with eager's
            export(dynamo=False, opset_version=20, input_names=list(axes), dynamic_axes=axes)
    else:
        shapes = _pytree.tree_map(
            lambda dims: dict.fromkeys(dims, torch.export.Dim.DYNAMIC),
            workload.dynamic_dims,
            is_leaf=lambda value: isinstance(value, list),
        )
        export(dynamic_shapes=shapes, verbose=False)


def _quantise(source: Path, folder: Path) -> None:
    """Dynamic quantisation is meant for transformers' products, not for convolutions."""
    from onnxruntime import quantization

    choices = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"]}
    quantization.quantize_dynamic(source, folder / _ONNX, **choices)


def onnx(workload: Workload, is_int8: bool = False) -> Path:
    path = kept(workload.name, partial(_export, workload)) / _ONNX
    return kept(f"{workload.name} int8", partial(_quantise, path)) / _ONNX if is_int8 else path
