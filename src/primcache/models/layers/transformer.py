"""torch's ``MultiheadAttention`` and ``TransformerEncoderLayer``.

Each ends in one of three functions of torch's, by conditions that decide what the result means.
So the modules' own code runs, and only those functions are replaced, here and in a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph, traceback

from primcache.core import settings
from primcache.core.dtypes import FLOATS
from primcache.models.frozen import FrozenWeight
from primcache.models.graph import nodes, spelling
from primcache.models.layers import multi_head
from primcache.models.layers.layer import Layer
from primcache.models.layers.linear import OPAQUE, linear
from primcache.models.layers.multi_head import Kernels
from primcache.ops import fusion
from primcache.ops.attention import scaled_dot_product_attention
from primcache.ops.normalization import layer_norm
from primcache.pytorch import compat
from primcache.pytorch.fallback import needs_gradient
from primcache.pytorch.tensors import dtype_of

_REPLACEMENTS: dict[tuple[str, str], Callable[..., Any]] = {
    ("F", "multi_head_attention_forward"): multi_head.attend,
    ("torch", compat.FUSED_ATTENTION): multi_head.attend_as_fused,
    ("torch", compat.FUSED_ENCODER_LAYER): multi_head.encode_as_fused,
}
"""By the global name of a module in torch's code, and the name of its function."""
_SPACES = {"F": F, "torch": torch}

_LEFT = "left"
"""In the place of a precision, for a module whose parts were not all taken alike."""
_ANNOTATION = "primcache_precision"


def _precision_of(module: Any) -> Any:
    """These functions read the weights of a module's parts, and never call them."""
    if isinstance(module, nn.MultiheadAttention):
        return getattr(module.out_proj, "_primcache_precision", _LEFT)
    precision = _precision_of(module.self_attn)
    for part in (module.linear1, module.linear2):
        if getattr(part, "_primcache_precision", _LEFT) != precision:
            return _LEFT
    return precision


def leaves_its_parts(module: nn.Module) -> bool:
    """Whether torch computes the parts that such a module doesn't call."""
    return not hasattr(module, "_primcache_precision") or _precision_of(module) == _LEFT


class _Namespace:
    """A Python module with some of its functions replaced."""

    def __init__(self, module: object) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@functools.cache
def _redirected(forward: FunctionType, precision: Any) -> FunctionType:
    """A copy of a module's ``forward`` that finds our functions under the names of torch's."""
    attention = F.scaled_dot_product_attention
    kernels = Kernels(
        functools.partial(linear, precision=precision),
        layer_norm,
        # oneDNN serves few cases, and the model asked for no attention of ours.
        lambda *values: (
            attention if settings.current().keeps_to_onednn else scaled_dot_product_attention
        )(*values),
    )
    spaces = {name: _Namespace(module) for name, module in _SPACES.items()}
    for (space, name), ours in _REPLACEMENTS.items():
        setattr(
            spaces[space], name, functools.partial(_either, ours, kernels, _SPACES[space], name)
        )
    names = {**forward.__globals__, **spaces}
    return FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__)


def _either(
    ours: Any, kernels: Kernels, space: object, name: str, *given: Any, **named: Any
) -> Any:
    tensors = [it for it in (*given, *named.values()) if isinstance(it, Tensor)]
    is_plain = all(type(it) in (Tensor, nn.Parameter, FrozenWeight) and it.is_cpu for it in tensors)
    is_ours = is_plain and dtype_of(tensors[0].dtype) in FLOATS and not needs_gradient(tensors)
    result = ours(kernels, *given, **named) if is_ours else None
    return getattr(space, name)(*given, **named) if result is None else result


def _forward(module: Any, *positional: Any, **named: Any) -> Any:
    forward, precision = module._primcache_original.forward, _precision_of(module)
    return (forward if precision == _LEFT else _redirected(forward, precision))(
        module, *positional, **named
    )


def _with_fast_path(forward: Any) -> FunctionType:
    """A copy of ``MultiheadAttention.forward`` that Dynamo doesn't keep off eager's fast path.

    The other path copies its tensors twice, and gives no NaN for a row that is all hidden.
    """
    names = {**forward.__globals__, _ASKS_FOR_A_TRACER: lambda: False}
    del names["__name__"]  # by which Dynamo would find the usual globals
    return FunctionType(forward.__code__.replace(), names, forward.__name__, forward.__defaults__)


_ASKS_FOR_A_TRACER = "_is_make_fx_tracing"
_ATTENTION = nn.MultiheadAttention.forward
_ATTENTION_AS_IN_EAGER = _with_fast_path(_ATTENTION)


def _traced(module: Any, *positional: Any, **named: Any) -> Any:
    forward = module._primcache_original.forward
    # A trace doesn't see what autocast does inside the fast path.
    if forward is _ATTENTION and not torch.is_autocast_enabled("cpu"):
        forward = _ATTENTION_AS_IN_EAGER
    with traceback.annotate({_ANNOTATION: _precision_of(module)}):
        return forward(module, *positional, **named)


def skips_padding(module: nn.Module) -> bool:
    """Whether eager may give zeros for padded positions, which a trace would compute."""
    return isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)


def is_recast(module: nn.Module) -> bool:
    """Whether autocast now acts inside one of the three functions, where a trace doesn't see it."""
    return isinstance(module, nn.MultiheadAttention) and torch.is_autocast_enabled("cpu")


def _traced_linear(
    precision: Any, input: Tensor, weight: Tensor, bias: Any, rows: Any = None, **epilogue: Any
) -> Tensor:
    if rows:
        weight, bias = weight[slice(*rows)], None if bias is None else bias[slice(*rows)]
    product = OPAQUE(input, weight, bias, False, precision, None)
    return fusion.finish(product, epilogue.get("residual"), epilogue.get("activation"))


def spell_out(graph: Graph) -> None:
    """Puts plain operators, which later passes take, in the place of the three functions."""
    for (space, name), ours in _REPLACEMENTS.items():
        for node in graph.find_nodes(op="call_function", target=getattr(_SPACES[space], name)):
            precision = node.meta.get("custom", {}).get(_ANNOTATION)
            result = nodes.example(node) if nodes.is_tensor(node) else nodes.example(node)[0]
            form = nodes.form(node.args[0]) if node.args else None
            if precision == _LEFT or nodes.is_excluded(node) or result.requires_grad:
                continue
            if form and form.dtype in FLOATS and form.dtype == dtype_of(result.dtype):
                product = functools.partial(_traced_linear, precision)
                kernels = Kernels(product, F.layer_norm, F.scaled_dot_product_attention)
                spelling.spell_out(node, functools.partial(ours, kernels))


_CLASSES = (
    "torch.nn.modules.activation.MultiheadAttention",
    "torch.nn.modules.transformer.TransformerEncoderLayer",
)
LAYERS = (
    Layer(
        _forward,
        dict.fromkeys(_CLASSES, _forward),
        traced=dict.fromkeys(_CLASSES, _traced),
        takes_any_call=True,
    ),
)
