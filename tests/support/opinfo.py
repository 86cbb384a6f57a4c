"""torch's own samples for our operators, and how to pass them to primcache."""

import itertools
import os
import random

import torch
from hypothesis import settings
from torch.testing._internal.common_methods_invocations import op_db

import primcache
from primcache.ops.table import PUBLIC

# Importing torch's samples has loaded a profile of its own, for every test defined after it.
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

_IS_LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"


def name_of(info):
    return info.name.removeprefix("nn.functional.")


_CUDA_ONLY = ("triton_optimized", "without_cudnn")
INFOS = [
    info for info in op_db if name_of(info) in PUBLIC and info.variant_test_name not in _CUDA_ONLY
]


def label(info):
    return ".".join(filter(None, (name_of(info), info.variant_test_name)))


def dtypes_of(info):
    """All that torch supports under the long profile; else float32 and two others, by a seed."""
    supported = sorted(info.supported_dtypes("cpu"), key=str)
    if _IS_LONG:
        return supported
    others = [dtype for dtype in supported if dtype != torch.float32]
    if name_of(info).startswith("max_pool"):  # even making its samples takes seconds
        return [torch.float32]
    chosen = random.Random(label(info)).sample(others, min(len(others), 2))
    return [dtype for dtype in supported if dtype == torch.float32 or dtype in chosen]


def samples_of(info, kind, dtype):
    """Max pooling has thousands, of which only the long profile takes all."""
    # An OpInfo's methods search the stack for a test, and seed every device for each sample.
    make = getattr(info, f"{kind}_func") or info.sample_inputs_func
    samples = make(info, "cpu", dtype, False)
    if not name_of(info).startswith("max_pool"):
        return list(samples)
    chosen = list(itertools.islice(samples, 0, None, 1 if _IS_LONG else 29))
    for sample in chosen:
        sample.kwargs["return_indices"] = False  # torch would compute those calls
    return chosen


def invoke(function, sample, **extra):
    return function(sample.input, *sample.args, **sample.kwargs, **extra)


def ours(info, suffix=""):
    """The public function for an OpInfo, or None if it has no such form."""
    return getattr(primcache, name_of(info) + suffix, None)


def tensors_of(sample):
    values = (sample.input, *sample.args, *sample.kwargs.values())
    return [value for value in values if isinstance(value, torch.Tensor)]


def mapped(sample, convert):
    """The sample with each tensor converted."""
    return sample.transform(lambda value: convert(value) if torch.is_tensor(value) else value)
