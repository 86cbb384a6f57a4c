"""Finds RMS norms, rotary embeddings, gates and grouped heads by their arithmetic.

Each matcher takes the last node of its formula, and gives the call to put in its place.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from primcache.core.dtypes import FLOATS
from primcache.kernels.rotary import RANK
from primcache.models.graph import fuse, nodes
from primcache.models.graph.nodes import are_equal, calls, example
from primcache.models.layers.attention import attention
from primcache.models.layers.decoder import gate, rms_norm, rotary
from primcache.models.layers.linear import linear
from primcache.ops.decoder import GATES

Found = tuple[Any, ...] | None
"""A function and its arguments."""

_ALL = slice(None)


def recognise_formulas(graph: Graph) -> None:
    # Backwards, so that a formula is found before any that is a part of it.
    for node in reversed(list(graph.nodes)):
        form = nodes.form(node)
        if not (node.users and form and form.dtype in FLOATS) or example(node).requires_grad:
            continue
        for matcher in (_rms_norm, _partial_rotary, _rotary, _gate, _grouped_attention):
            if (found := matcher(node)) and _replace(node, found):
                break


def _replace(node: Node, found: tuple[Any, ...]) -> bool:
    kept = {value for value in found if isinstance(value, Node)}
    parts: set[Node] = set()
    pending = [node]
    while pending:
        sources = filter(nodes.is_tensor, pending.pop().all_input_nodes)
        pending += (new := set(sources) - kept - parts)
        parts |= new
    if not all(map(nodes.is_pure, parts)):
        return False
    # What a part has read, or has made, must be the same at the last node.
    if not nodes.can_move_to(min(parts, default=node.prev), node):
        return False
    nodes.replace(node, *found)
    nodes.erase_unused(*sorted(parts, reverse=True))
    return True


def _operands(node: Any, name: str) -> Iterator[tuple[Any, Any]]:
    """Those of a plain sum or product, in both orders."""
    if calls(node, name) and len(node.args) == 2 and not node.kwargs:
        yield node.args
        yield node.args[::-1]


def _only_operand(node: Any, name: str) -> Any:
    return node.args[0] if calls(node, name) and len(node.args) == 1 and not node.kwargs else None


def _has_rows(node: Any) -> bool:
    form = nodes.form(node)
    return form is not None and form.strides[-1:] == (1,) and form.shape[-1] > 1


def _width(node: Any) -> Any:
    return example(node).shape[-1]


def _widened(node: Any) -> Any:
    """What a node converts to float32, or else itself."""
    is_widened = nodes.is_cast(node) and example(node).dtype == torch.float32
    return node.args[0] if is_widened and example(node.args[0]).itemsize == 2 else node


def _rms_norm(node: Node) -> Found:
    if found := _rounded(node, _normalised_as_gemma):
        return rms_norm, found[0], found[2], found[1], "gemma"
    for weight, rest in _operands(node, "mul"):
        if (found := _rounded(rest, _normalised)) and _is_weight(weight, found[0]):
            return rms_norm, found[0], weight, found[1], "llama"
    found = _rounded(node, _normalised)
    return found and (rms_norm, found[0], None, found[1], "llama")


def _rounded(node: Any, matcher: Any) -> Found:
    """A float32 formula whose result is brought to the dtype of its input."""
    found: Found = matcher(node.args[0] if nodes.is_cast(node) else node)
    return found if found and example(found[0]).dtype == example(node).dtype else None


def _is_weight(weight: Any, input: Node) -> bool:
    if nodes.rank(weight) != 1 or not _has_rows(weight):
        return False
    has_dtype = example(weight).dtype in (torch.float32, example(input).dtype)
    return has_dtype and are_equal(_width(weight), _width(input))


def _normalised_as_gemma(node: Any) -> Found:
    for rest, factor in _operands(node, "mul"):
        for one, wide in _operands(factor, "add"):
            found = _normalised(rest) if one == 1 else None
            if found and _is_weight(_widened(wide), found[0]) and example(wide).itemsize == 4:
                return *found, _widened(wide)
    return None


def _normalised(node: Any) -> Found:
    """The input and eps of ``x * rsqrt(mean(x ** 2) + eps)``, computed in float32."""
    for input, factor in _operands(node, "mul"):
        for mean, eps in _operands(_only_operand(factor, "rsqrt"), "add"):
            wide = _squared_and_averaged(mean)
            if not (_has_rows(wide) and isinstance(example(eps), int | float | torch.SymFloat)):
                continue
            if example(wide).dtype == torch.float32 and input in (wide, _widened(wide)):
                return _widened(wide), eps
    return None


def _squared_and_averaged(mean: Any) -> Any:
    bound = nodes.bind(mean, "input", "dim", keepdim=False) if calls(mean, "mean") else None
    if not bound or bound["keepdim"] is not True or not (rank := nodes.rank(mean)):
        return None
    dim, square = bound["dim"], bound["input"]
    if [*(dim if isinstance(dim, list | tuple) else [dim])] not in ([-1], [rank - 1]):
        return None
    if calls(square, "pow") and square.args[1:] == (2,) and not square.kwargs:
        return square.args[0]
    twice = (first for first, second in _operands(square, "mul") if first is second)
    return next(twice, _only_operand(square, "square"))


def _joined_features(node: Any) -> Any:
    """The two tensors that a node concatenates along their last dimension."""
    bound = nodes.bind(node, "tensors", dim=0) if calls(node, "cat") else None
    if not bound or not isinstance(bound["tensors"], list | tuple) or len(bound["tensors"]) != 2:
        return None
    return bound["tensors"] if bound["dim"] in (-1, example(node).dim() - 1) else None


def _split_features(low: Any, high: Any) -> Any:
    """The tensor whose first features `low` slices off, and `high` all the others."""
    if not (calls(low, "getitem") and calls(high, "getitem")) or low.args[0] is not high.args[0]:
        return None
    whole, indices = low.args[0], (low.args[1], high.args[1])
    if not _has_rows(whole) or not all(type(index) is tuple and index for index in indices):
        return None
    leading = (...,), (_ALL,) * (example(whole).dim() - 1)
    if not all(it[:-1] in leading and type(it[-1]) is slice for it in indices):
        return None
    first, second = (index[-1] for index in indices)
    is_open = first.start in (None, 0) and second.stop is first.step is second.step is None
    return whole if is_open and first.stop is not None and first.stop == second.start else None


def _rotary(node: Any) -> Found:
    for straight, crossed in _operands(node, "add"):
        for swapped, sin in _operands(crossed, "mul"):
            if not (halves := _joined_features(swapped)):
                continue
            input = _split_features(halves[1], _only_operand(halves[0], "neg"))
            if input is None or not are_equal(*map(_width, halves)):
                continue
            for same, cos in _operands(straight, "mul"):
                if same is input and _turns(node, input, cos, sin):
                    return rotary, input, cos, sin
    return None


def _turns(result: Node, input: Node, cos: Any, sin: Any) -> bool:
    tensors = result, input, cos, sin
    if not all(map(_has_rows, tensors)) or len({example(it).dtype for it in tensors}) > 1:
        return False
    # The operator lays out its result as eager does with the operands in the usual order.
    straight: Any = result.args[0]
    is_usual = straight.args[0] is input or example(input).is_contiguous()
    has_width = all(are_equal(_width(it), _width(input)) for it in (cos, sin))
    has_shape = are_equal(example(result).shape, example(input).shape)
    return is_usual and has_width and has_shape and example(input).dim() <= RANK


def _partial_rotary(node: Node) -> Found:
    parts = _joined_features(node)
    found = _rotary(parts[0]) if parts else None
    input = found and _split_features(found[1], parts[1])
    return found and (rotary, input, *found[2:]) if input and _has_rows(parts[1]) else None


def _gate(node: Node) -> Found:
    for activated, other in _operands(node, "mul"):
        if not (isinstance(activated, Node) and len(activated.users) == 1 and activated.args):
            continue
        input: Any = activated.args[0]
        if not (_is_product(input) and _is_product(other)):
            continue
        name = fuse.activation_of(activated)
        first, second = example(input), example(other)
        if name in GATES and first.dtype == second.dtype and are_equal(first.shape, second.shape):
            return gate, input, other, name
    return None


def _is_product(node: Any) -> bool:
    """Whether it is the result of a linear layer, or a part of one."""
    if calls(node, "getitem") and calls(node.args[0], *nodes.SPLITS):
        node = node.args[0].args[0]
    return getattr(node, "target", None) is linear


def _grouped_attention(node: Node) -> Found:
    """Attention reads shared heads where they lie, so they need no repeating."""
    if node.target is not attention or len(node.args) != 7:
        return None
    query, *repeated = (example(each) for each in node.args[:3])
    key, value = map(_before_repeating, node.args[1:3])
    if not (key and value and query.dim() == 4 and _has_rows(key) and _has_rows(value)):
        return None
    has_heads = all(are_equal(query.shape[1], each.shape[1]) for each in repeated)
    if has_heads and are_equal(example(key).shape[1], example(value).shape[1]):
        return attention, node.args[0], key, value, *node.args[3:6], True
    return None


def _before_repeating(node: Any) -> Any:
    """The x of ``x[:, :, None].expand(...).reshape(...)``, if that repeats each of its heads."""
    if not (calls(node, "reshape") and calls(expanded := node.args[0], "expand")):
        return None
    spaced, indices = expanded.args[0], [(_ALL, _ALL, None, *[_ALL] * n) for n in range(3)]
    is_spaced = calls(spaced, "getitem") and spaced.args[1] in indices
    if not (is_spaced or (calls(spaced, "unsqueeze") and spaced.args[1:] == (2,))):
        return None
    ranks = [nodes.rank(each) for each in (spaced.args[0], expanded, node)]
    if ranks != [4, 5, 4]:
        return None
    batch, heads, repeats, *rest = example(expanded).shape
    only_repeats = are_equal(example(spaced.args[0]).shape, (batch, heads, *rest))
    merges = are_equal(example(node).shape, (batch, heads * repeats, *rest))
    return spaced.args[0] if only_repeats and merges else None
