"""Ungrouped and depthwise transposed convolutions, whose weights take up no precision."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from primcache.core import settings
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Call
from primcache.models.graph import nodes
from primcache.models.layers import folding
from primcache.models.layers.images import is_torchs_own, shows_its_layout, where_faster
from primcache.models.layers.layer import Derived, Layer, reads_afresh
from primcache.models.layers.weight_norm import normed
from primcache.models.weights import registry
from primcache.models.weights.registry import Derivation, Source
from primcache.ops import transposed
from primcache.ops.transposed import OF_MATRICES, OF_WEIGHTS, attributes_of, form_of
from primcache.pytorch.tensors import meta_of

_GEOMETRY = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}
_LEAST_MULTIPLICATIONS = 2**23
"""With fewer, working out a new shape takes a module longer than the kernel saves."""
_UNASKED = tuple(replace(op, gradient=None) for op in OF_WEIGHTS)
"""As steps that torch computes, with no fallback, if oneDNN's route has no kernel for them."""
_PLAIN = Derivation(transposed.as_matrix)
_NORMED = Derivation(lambda *parts: transposed.as_matrix(normed(*parts)))


def conv_transpose(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[Any], **options: Any
) -> Tensor:
    """`geometry` is as in ``F.conv_transpose1d``. The options may have a ``weight_norm``."""
    source, attributes = _source(input, weight, **options), attributes_of(*geometry)
    if not reads_afresh(*source.parameters, input, bias) and (entry := registry.current(*source)):
        op, form = OF_MATRICES[weight.dim() - 3], _form(meta_of(weight), options)
        return transposed.call_cast(op, (input, entry.weight, bias), (*attributes, *form))
    if gained := options.get("weight_norm"):
        weight = normed(weight, *gained)
    # oneDNN would build code for each size, which is no faster than torch's own call of it.
    return OF_WEIGHTS[weight.dim() - 3].reference(input, weight, bias, *attributes)


def _form(stored: Meta, options: dict[str, Any]) -> tuple[Dims, bool]:
    """A weight norm's result is contiguous, however its direction lies."""
    return form_of(Meta.dense(stored.shape, stored.dtype) if "weight_norm" in options else stored)


def _source(_: object, weight: Any, *__: object, weight_norm: Any = None, **___: object) -> Source:
    if weight_norm is None:
        return Source(_PLAIN, (weight,))
    gain, dim = weight_norm
    return Source(_NORMED, (weight, gain), settings=(dim,))


def _call(
    derived: Derived, input: Any, _: object, bias: Any, geometry: Any, **options: Any
) -> Call:
    packed = derived[0]
    attributes = *attributes_of(*geometry), *_form(packed.values, options)
    return OF_MATRICES[len(packed.values.shape) - 3], (input, packed, bias), attributes


def depthwise(
    input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Sequence[Any]
) -> Tensor:
    """Nothing is packed, so the weight may be any tensor, such as a filter that was expanded.

    Only programs take it: at a size that repeats, torch is as fast as ours with its two copies.
    """
    op, attributes = OF_WEIGHTS[weight.dim() - 3], attributes_of(*geometry)
    if settings.current().keeps_to_onednn:
        return op.reference(input, weight, bias, *attributes)
    return transposed.call_cast(op, (input, weight, bias), attributes)


def _call_depthwise(_: None, input: Any, weight: Any, bias: Any, geometry: Any) -> Call:
    return _UNASKED[weight.dim() - 3], (input, weight, bias), attributes_of(*geometry)


def _forward(module: Any, input: Tensor) -> Tensor | None:
    if module.groups != 1 or module.padding_mode != "zeros" or not is_torchs_own(module):
        return None
    weight, folds = folding.stored_weight(module)
    is_small = input.numel() * weight.numel() < _LEAST_MULTIPLICATIONS * module.in_channels
    if is_small and not folds:  # torch's weight norm would pass for a write, and cost a packing
        return None
    geometry = [getattr(module, name) for name in _GEOMETRY]
    return conv_transpose(input, weight, module.bias, geometry, **folds)


def _lower(node: Node) -> None:
    if not (nodes.calls(node, *(op.name for op in OF_WEIGHTS)) and nodes.is_inferred(node)):
        return
    bound = nodes.bind(node, "input", "weight", bias=None, **_GEOMETRY)
    if not bound:
        return
    input, given, bias = bound["input"], bound["weight"], bound["bias"]
    shape, geometry = nodes.example(given).shape, tuple(bound[name] for name in _GEOMETRY)
    if not shows_its_layout(input, len(shape) - 2):
        return
    if bound["groups"] == 1:
        weight, _, folds = folding.unspelled(node, given, None)
        if "rows" not in folds and folding.are_foldable(weight):
            nodes.replace(node, conv_transpose, input, weight, bias, geometry, **folds)
            nodes.erase_unused(given)
    elif nodes.rank(input) == len(shape):
        # Any sizes would get the right answer, so those of the trace will do.
        groups = nodes.hint(nodes.example(bound["groups"]))
        if [*map(nodes.hint, shape[:2])] == [groups, 1]:
            nodes.replace(node, depthwise, input, given, bias, geometry)


MODULES = {
    f"torch.nn.modules.conv.ConvTranspose{rank}d": where_faster(_forward, 1) for rank in (1, 2, 3)
}
LAYERS = (
    Layer(conv_transpose, MODULES, _lower, _call, _source),
    Layer(depthwise, call=_call_depthwise),
)
