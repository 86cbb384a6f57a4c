"""Attention for transformers' models, through its ``AttentionInterface``.

A model gets here by ``attn_implementation="primcache"``, or because `optimize` has shown that name
to its attention modules. `optimize` never writes to a configuration: models share them, and the
code around attention tests for the name ``"sdpa"``.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import wrapt
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from primcache.core import settings
from primcache.models import hugging_face_code as source
from primcache.models.layers.layer import defined_as
from primcache.ops.attention import scaled_dot_product_attention
from primcache.pytorch.compat import count_dispatch_modes, is_jit_tracing
from primcache.pytorch.fallback import needs_gradient

NAME = "primcache"
"""Under which `primcache._transformers` registers `attention`."""
_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
_ONLY_IN_EAGER = ("softcap", "s_aux", "sinks", "output_attentions")
_NOT_FOR_ATTENTION = frozenset(
    {
        *("position_ids", "position_embeddings", "cache_position", "use_cache", "return_dict"),
        *("output_hidden_states", "output_router_logits", "num_items_in_batch", "labels"),
        *("encoder_hidden_states", "encoder_attention_mask", "token_type_ids", "logits_to_keep"),
        "sliding_window",  # the mask has it
    }
)
"""What models pass on to every implementation, though it has no bearing on the result."""


class _Redirected(wrapt.ObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """A configuration as a taken attention module sees it."""

    @property
    def _attn_implementation(self) -> Any:
        name = self.__wrapped__._attn_implementation
        return NAME if name == "sdpa" else name

    @_attn_implementation.setter
    def _attn_implementation(self, name: Any) -> None:
        self.__wrapped__._attn_implementation = name

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)


def _read_config(module: nn.Module) -> Any:
    config = module.__dict__["config"]
    return config if is_dynamo_compiling() else _Redirected(config)


def _write_config(module: nn.Module, config: Any) -> None:
    vars(module)["config"] = config.__wrapped__ if type(config) is _Redirected else config


MEMBERS = {"config": property(_read_config, _write_config)}
"""What the class of a taken attention module adds."""


def _is_by_name(module: nn.Module) -> bool:
    """Whether the model itself asks for primcache, be it optimised as well or not."""
    config = getattr(module, "config", None)
    return type(config) is not _Redirected or config.__wrapped__._attn_implementation == NAME


def is_attention(cls: Any) -> bool:
    """Whether a class looks up its attention by its configuration, with no case for ``"sdpa"``."""
    code = getattr(_written_forward(cls), "__code__", None)
    if code is None or not {source.TABLE, "config", "_attn_implementation"} <= {*code.co_names}:
        return False
    return not source.names_sdpa(code)


def obstacle(module: nn.Module) -> str | None:
    if "config" not in vars(module):
        return "it has no configuration of its own"
    table = _namespace(type(module)).get(source.TABLE, {})
    return None if defined_as(table.get("sdpa")) == _SDPA else "its 'sdpa' has been replaced"


def why_unused(module: Any) -> str | None:
    """Why an attention module doesn't call primcache at present, if it doesn't."""
    name = getattr(module.config, "_attn_implementation", None)
    if name == NAME:
        is_served = not _is_by_name(module) or _module_takes_sdpa(type(module))
        return None if is_served else "its model only supports 'eager' attention"
    if name == "sdpa":
        return "excluded, or not optimised"
    return f"its attn_implementation is {name!r}, and only 'sdpa' is replaced"


def _namespace(cls: Any) -> Mapping[str, Any]:
    return getattr(_written_forward(cls), "__globals__", {})


def _written_forward(cls: Any) -> Any:
    return inspect.unwrap(getattr(cls, "forward", cls))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _module_takes_sdpa(cls: type) -> bool:
    return source.takes_sdpa(_namespace(cls).get("__name__", ""))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _config_takes_sdpas_masks(file: str) -> bool:
    return source.takes_sdpas_masks(file.replace(".configuration_", ".modeling_"))


def mask(*positional: Any, **named: Any) -> Any:
    """Eager's mask suits every model. That of ``"sdpa"`` is faster, for those that take it."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    is_lean = _config_takes_sdpas_masks(type(named.get("config")).__module__)
    return (sdpa_mask if is_lean else eager_mask)(*positional, **named)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *positional: Any,
    **options: Any,
) -> Any:
    """What primcache doesn't compute goes to the implementation that the model would have had."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    operands = query, key, value, attention_mask
    given = {name: it for name, it in options.items() if it is not None and it is not False}
    is_by_name = _is_by_name(module)
    if is_by_name:
        if "block_indices" in given:
            raise ValueError(f"expected dense attention for {NAME!r}, got block_indices")
        if any(name in given for name in _ONLY_IN_EAGER) or not _module_takes_sdpa(type(module)):
            return _eagerly(module, *operands, *positional, **options)
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if (
        is_dynamo_compiling()
        or is_jit_tracing()
        or count_dispatch_modes()
        # oneDNN serves few cases, and the model asked for no attention of ours.
        or (not is_by_name and settings.current().keeps_to_onednn)
        or positional
        or given.pop("dropout", 0)
        or given.keys() - _NOT_FOR_ATTENTION - {"scaling", "is_causal", "position_bias"}
        or defined_as(sdpa) != _SDPA
        or not (type(query) is Tensor and query.is_cpu and query.dim() == 4)
        # torch's own forward pass keeps what its backward pass needs.
        or needs_gradient((*operands, given.get("position_bias")))
    ):
        return sdpa(module, *operands, *positional, **options)

    is_causal = _is_causal(module, query, attention_mask, options)
    if (bias := given.get("position_bias")) is not None:
        hidden = _earlier(query, key) if is_causal else attention_mask
        attention_mask, is_causal = _added(bias, hidden, key.dtype), False
    result = scaled_dot_product_attention(
        *(query, key, value, attention_mask),
        is_causal=is_causal,
        scale=options.get("scaling"),
        enable_gqa=getattr(module, "num_key_value_groups", 1) > 1,
    )
    return result.transpose(1, 2).contiguous(), None


def _is_causal(
    module: nn.Module, query: Tensor, mask: Tensor | None, options: Mapping[str, Any]
) -> bool:
    """Whether a missing mask stands for the causal one."""
    asked = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if asked is None else asked
    return bool(mask is None and is_causal and query.shape[2] > 1)


def _earlier(query: Tensor, key: Tensor) -> Tensor:
    return query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()


def _added(bias: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
    if mask is None:
        return bias.contiguous()
    if mask.dtype != torch.bool:
        return (bias + mask).contiguous()
    return bias.where(mask, max(torch.finfo(dtype).min, torch.finfo(bias.dtype).min)).contiguous()


def _eagerly(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *positional: Any,
    **options: Any,
) -> Any:
    """The model's own spelled-out attention, with the mask in the form that it adds."""
    eager = _namespace(type(module)).get("eager_attention_forward")
    if eager is None:
        raise ValueError(
            f"expected an eager_attention_forward beside {type(module).__name__} for what "
            f"{NAME!r} doesn't compute, got none: use attn_implementation='eager'"
        )
    if _module_takes_sdpa(type(module)) and _is_causal(module, query, mask, options):
        mask = _earlier(query, key)
    if mask is not None and mask.dtype == torch.bool:
        mask = _added(query.new_zeros(()), mask, query.dtype)
    return eager(module, query, key, value, mask, *positional, **options)
