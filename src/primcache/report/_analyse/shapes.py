"""Parts a key's sizes into those that belong to the model and those that follow its input."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass
from math import prod

from primcache.report._tally import Key

_NAMED_SIZE = re.compile(r"([a-z]+)(\d{1,18})", re.ASCII)
_SIZE = re.compile(r"\d{1,18}", re.ASCII)
_INPUT_SIZES = {"mb": "batch", "id": "depth", "ih": "height", "iw": "width", "t": "time steps"}
_INPUT_SIZE = re.compile(rf"(?<![a-z])({'|'.join(_INPUT_SIZES)})(\d{{1,18}})", re.ASCII)
# Output sizes follow the input's, and so does TensorFlow's "same" padding.
_MOVING_SIZE = re.compile(r"(?<![a-z])(mb|t|[iop][dhw])-?\d+", re.ASCII)
_WEIGHTED = frozenset({"convolution", "deconvolution", "inner_product", "rnn"})
_PARAMETERS = frozenset({"weight", "bias"})
_IMAGE_RANK = 4


@dataclass(frozen=True, slots=True)
class Shape:
    family: Hashable
    """Equal for keys that may be one layer at different input sizes."""
    sizes: tuple[tuple[str, int], ...]
    """The sizes that may follow the input, by name."""
    has_weights: bool
    """Whether weights pin the family to a few layers. A ReLU's family spans the whole model."""


def dimensions(text: str) -> list[int]:
    """The sizes in ``4x16``; 0 for one that is unknown, such as oneDNN's run-time ``*``."""
    return [int(size) if _SIZE.fullmatch(size) else 0 for size in text.split("x")]


def onednn_shape(key: Key) -> Shape:
    kind = (key.primitive, key.variant)
    if key.problem[:1].isalpha():  # Such as mb1_ic3oc64_ih224oh112kh7, rather than 4x16.
        sizes = tuple((_INPUT_SIZES[n], int(size)) for n, size in _INPUT_SIZE.findall(key.problem))
        return Shape((kind, _MOVING_SIZE.sub("", key.problem)), sizes, key.primitive in _WEIGHTED)

    source, *others = map(dimensions, key.problem.split(" ")[0].split(":"))
    if key.primitive == "matmul" and others and len(source) >= 2:
        weights = others[0]
        batch = tuple((f"batch dim {axis}", size) for axis, size in enumerate(source[:-2]))
        sizes = (*batch, ("rows (M)", source[-2]))
        if prod(weights[:-2]) == 1:
            return Shape((kind, len(source), tuple(weights)), sizes, has_weights=True)
        sizes += (("inner size (K)", source[-1]), ("columns (N)", weights[-1]))
        return Shape((kind, len(source)), sizes, has_weights=False)
    sizes = tuple((f"dim {axis}", size) for axis, size in enumerate(source))
    return Shape((kind, _rank_and_channels(source)), sizes, has_weights=False)


def plan_shape(key: Key) -> Shape:
    family: list[Hashable] = [key.primitive, key.variant]
    sizes: list[tuple[str, int]] = []
    has_weights = False
    for operand in key.operands.split():
        name, dtype, shape, *_ = *operand.split(":"), "", ""
        if name in _PARAMETERS:
            family.append((name, dtype, shape))
            has_weights = True
        else:
            found = dimensions(shape)
            family.append((name, dtype, _rank_and_channels(found)))
            sizes += ((f"{name} dim {axis}", size) for axis, size in enumerate(found))
    return Shape(tuple(family), tuple(sizes), has_weights)


def weight_elements(key: Key) -> int:
    """How many weights a oneDNN convolution, inner product or matmul has; otherwise 0."""
    if key.primitive == "matmul":
        operands = key.problem.split(":")
        return prod(dimensions(operands[1])) if len(operands) > 1 else 0
    named = {name: int(size) for name, size in _NAMED_SIZE.findall(key.problem)}
    if key.primitive not in _WEIGHTED or not {"ic", "oc"} <= named.keys():
        return 0
    window = ("id", "ih", "iw") if key.primitive == "inner_product" else ("kd", "kh", "kw")
    return prod(named.get(name, 1) for name in ("ic", "oc", *window)) // (named.get("g") or 1)


def _rank_and_channels(sizes: list[int]) -> tuple[int, int]:
    """Dimension 1 of an image, or of attention scores, counts channels or heads."""
    return len(sizes), sizes[1] if len(sizes) >= _IMAGE_RANK else 0
