"""The activation modules that `optimize` takes. The backend fuses activations instead."""

from __future__ import annotations

from primcache.models.layers.layer import Layer
from primcache.ops.activations import elu, gelu, mish, softplus

_TORCH, _TRANSFORMERS = "torch.nn.modules.activation", "transformers.activations"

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
    ),
    Layer(
        mish,
        {
            f"{_TORCH}.Mish": lambda it, input: mish(input, it.inplace),
            f"{_TRANSFORMERS}.MishActivation": lambda _, input: mish(input),
        },
    ),
    Layer(
        softplus, {f"{_TORCH}.Softplus": lambda it, input: softplus(input, it.beta, it.threshold)}
    ),
)
