"""The activation modules that `optimize` takes. The backend fuses activations instead."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F

from primcache.models.layers.layer import Layer, method_defined_as
from primcache.ops.activations import elu, gelu, mish, softplus

_TORCH, _TRANSFORMERS = "torch.nn.modules.activation", "transformers.activations"


def _keeps_its_act(module: Any) -> bool:
    """Some of transformers' classes only call ``act``: torch's function, or their own formula."""
    usual = next(filter(None, (_ACTS.get(base.__name__) for base in type(module).__mro__)), None)
    if usual is None:
        return True
    act = module.act
    if type(act) is partial and not act.args and act.keywords == {"approximate": "tanh"}:
        act = act.func, "tanh"
    return (method_defined_as(act, module) or act) in usual


_ACTS = {
    "GELUActivation": (F.gelu, f"{_TRANSFORMERS}.GELUActivation._gelu_python"),
    "GELUTanh": ((F.gelu, "tanh"), f"{_TRANSFORMERS}.GELUTanh._gelu_tanh_python"),
    "MishActivation": (F.mish, f"{_TRANSFORMERS}.MishActivation._mish_python"),
}

LAYERS = (
    Layer(elu, {f"{_TORCH}.ELU": lambda it, input: elu(input, it.alpha, it.inplace)}),
    Layer(
        gelu,
        {
            f"{_TORCH}.GELU": lambda it, input: gelu(input, it.approximate),
            f"{_TRANSFORMERS}.GELUActivation": lambda _, input: gelu(input),
            **{
                f"{_TRANSFORMERS}.{name}": lambda _, input: gelu(input, "tanh")
                for name in ("GELUTanh", "NewGELUActivation", "FastGELUActivation")
            },
        },
        is_intact=_keeps_its_act,
    ),
    Layer(
        mish,
        {
            f"{_TORCH}.Mish": lambda it, input: mish(input, it.inplace),
            f"{_TRANSFORMERS}.MishActivation": lambda _, input: mish(input),
        },
        is_intact=_keeps_its_act,
    ),
    Layer(
        softplus, {f"{_TORCH}.Softplus": lambda it, input: softplus(input, it.beta, it.threshold)}
    ),
)
