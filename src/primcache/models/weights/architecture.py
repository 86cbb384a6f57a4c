"""What makes two models with the same tensors compute the same: their classes and settings.

Settings are listed by name, since most attributes are no settings. A model that is loaded may well
have another dropout, path or counter than the one that was saved.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

_SETTINGS = (
    *("stride", "padding", "padding_mode", "output_padding", "dilation", "groups", "kernel_size"),
    *("eps", "variance_epsilon", "num_groups", "approximate", "negative_slope"),
    *("num_heads", "num_attention_heads", "head_dim", "batch_first", "norm_first", "activation"),
    *("scaling", "is_causal", "is_decoder", "sliding_window", "layer_types", "embed_scale"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "position_embedding_type"),
    *("attn_logit_softcapping", "final_logit_softcapping", "logit_scale", "hidden_act"),
    *("num_experts_per_tok", "norm_topk_prob", "do_layer_norm_before", "use_parallel_residual"),
)
"""Attributes, of a module or of its ``config``, that change results and no tensor's shape."""
_SETTINGS_OF_TORCH = (
    *_SETTINGS,
    *("mode", "size", "scale_factor", "align_corners", "output_size", "ceil_mode", "norm_type"),
    *("count_include_pad", "divisor_override", "upscale_factor", "downscale_factor", "max_norm"),
    *("dim", "start_dim", "end_dim", "unflattened_size", "normalized_shape", "add_zero_attn"),
    *("alpha", "beta", "k", "lambd", "threshold", "value", "min_val", "max_val"),
)
"""With words that could mean anything in another class."""
_NO_MODULE = {"class": "none"}


def describe(model: nn.Module) -> dict[str, dict[str, str]]:
    """Each module's facts. Those of a configuration go with the first module that has it."""
    described, configs = {}, set()
    for name, module in model.named_modules():
        is_torchs = type(module).__module__.startswith("torch.nn.")
        facts = described[name] = {"class": type(module).__name__}
        facts.update(_settings(module, _SETTINGS_OF_TORCH if is_torchs else _SETTINGS))
        config = vars(module).get("config")
        if hasattr(config, "__dict__") and id(config) not in configs:
            configs.add(id(config))
            facts.update((f"config.{key}", value) for key, value in _settings(config, _SETTINGS))
    return described


def _settings(holder: object, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    attributes = vars(holder)
    for name in filter(attributes.__contains__, names):
        value = attributes[name]
        parts = value if isinstance(value, tuple | list) else [value]
        if isinstance(value, FunctionType | BuiltinFunctionType):
            yield name, value.__name__
        elif all(isinstance(part, int | float | str | None) for part in parts):
            yield name, json.dumps(value)


def compare(model: nn.Module, stored: Mapping[str, Mapping[str, Any]]) -> None:
    """Raises `ValueError` with the first difference from what `describe` gave of another model.

    A setting that only one side has is none: versions of a class differ in what they keep.
    """
    own = describe(model)
    for name in own | dict(stored):
        ours, theirs = own.get(name, _NO_MODULE), stored.get(name, _NO_MODULE)
        for fact, value in ours.items():
            if theirs.get(fact, value) != value:
                raise ValueError(
                    f"expected the model's {fact} {value} for the module {name!r}, "
                    f"got {theirs[fact]}"
                )
