"""The one table that says who computes a call. No other module asks what the processor has.

A call goes to the first of its operator's rows whose condition holds, whose features are all
there, and whose candidate doesn't refuse it. No timing has a say. The manual's table is made from
these rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from primcache.core import library, native, settings
from primcache.core.dtypes import BFLOAT16, FLOAT16, HALVES, INT8
from primcache.core.operator import Candidate, Packed, Problem, stored_dtype
from primcache.kernels import (
    attention,
    attention_onednn,
    binary,
    copies,
    direct,
    eltwise,
    group_norm,
    int8_onednn,
    normalization,
    packed_convolution,
    packed_product,
    per_channel,
    pointwise,
    products,
    recurrent,
    resampling,
    rms_norm,
    rotary,
    softmax,
    transposed,
)
from primcache.kernels.convolution import Convolution
from primcache.kernels.widening import widened

Feature = Literal["AVX2", "VNNI", "AVX512-BF16", "AMX", "oneDNN's bfloat16", "oneDNN's float16"]


def isa() -> settings.Isa:
    """The build of our kernels that runs: the widest that the processor and ``max_isa`` allow."""
    return settings.ISAS[native.features(settings.process.max_isa).isa]


def features() -> frozenset[Feature]:
    """What rows may need. ``max_isa`` takes away the instructions that lie beyond it."""
    ours, onednn = native.features(settings.process.max_isa), library.loaded()
    theirs = onednn.isa if onednn else ""
    # On these, oneDNN imitates the bfloat16 instructions at half the speed of float32.
    imitates = theirs in ("avx512_core", "avx512_core_vnni")
    found: dict[Feature, object] = {
        "AVX2": native.features(None).isa,
        "VNNI": ours.has_byte_dot,
        "AVX512-BF16": ours.has_bfloat16_dot,
        "AMX": "amx" in theirs and isa() == "avx512",
        "oneDNN's bfloat16": library.runs(BFLOAT16) and not imitates,
        "oneDNN's float16": library.runs(FLOAT16),
    }
    return frozenset(feature for feature, is_there in found.items() if is_there)


class Condition(NamedTuple):
    text: str
    holds: Callable[[Any], object]

    def __and__(self, other: Condition) -> Condition:
        text = f"{self.text}, {other.text}"
        return Condition(text, lambda problem: self.holds(problem) and other.holds(problem))


class Row(NamedTuple):
    operators: str
    condition: Condition
    needs: Feature | None
    candidate: Candidate


def _is_packed(problem: Any) -> bool:
    return isinstance(getattr(problem, "weight", None), Packed)


def _suits_winograd(problem: Convolution) -> bool:
    """Past these channel counts, transforming the filters takes the time that it saves."""
    filter = problem.filter
    outputs, channels, *window = filter.weight_shape
    is_plain = (window, filter.strides, filter.dilations) == ([3, 3], (1, 1), (1, 1))
    has_sizes = channels in range(64, 257, 16) and 64 <= outputs <= 256
    is_finite = isinstance(problem.weight, Packed) and problem.weight.finite
    return is_plain and filter.groups == 1 and has_sizes and is_finite


_ANY = Condition("any", lambda _: True)
_PACKED = Condition("a packed weight", _is_packed)
_OF_MODEL = Condition("a model's weight", lambda it: _is_packed(it) and it.weight.of_model)
_INT8 = Condition("an int8 weight", lambda it: stored_dtype(it) == INT8)
_BFLOAT16 = Condition("all bfloat16", lambda it: it.result.dtype == stored_dtype(it) == BFLOAT16)
_FLOAT16 = Condition("all float16", lambda it: it.result.dtype == stored_dtype(it) == FLOAT16)
_16_BITS = Condition("a 16-bit weight", lambda it: stored_dtype(it) in HALVES)
_SCALED = Condition("a scale for each output", lambda it: it.has_scale)
_3X3 = Condition("3x3 at stride 1, with 64 to 256 channels", _suits_winograd)
_DEPTHWISE = Condition("depthwise", lambda it: it.is_depthwise)
_OWN_MOMENTS = Condition("no running statistics", lambda it: isinstance(it, group_norm.GroupNorm))
_BY_CHANNEL = Condition("any other", lambda it: isinstance(it, per_channel.PerChannel))

TABLE: tuple[Row, ...] = (
    Row("softmax", _ANY, None, softmax.OURS),
    Row("softmax", _ANY, None, softmax.ONEDNN),
    Row("unary", _ANY, None, pointwise.OURS),
    Row("unary", _ANY, None, eltwise.ONEDNN),
    Row("binary", _ANY, None, pointwise.OURS),
    Row("binary", _ANY, None, binary.ONEDNN),
    Row("layer_norm", _ANY, None, normalization.OURS),
    Row("layer_norm", _ANY, None, normalization.ONEDNN),
    Row("rms_norm", _ANY, None, rms_norm.OURS),
    Row("group_norm", _ANY, None, group_norm.OURS),
    Row("attention", _ANY, None, attention.OURS),
    Row("attention", _ANY, None, attention_onednn.ONEDNN),
    #
    Row("products", _INT8, "AMX", int8_onednn.BETWEEN_OUR_ENDS),
    Row("products", _INT8, "VNNI", packed_product.INT8_BY_DOT),
    Row("products", _INT8, None, packed_product.INT8),
    Row("products", _BFLOAT16, "AMX", products.ONEDNN),
    Row("products", _PACKED & _BFLOAT16, "AVX512-BF16", packed_product.BFLOAT16_BY_DOT),
    Row("products", _PACKED & _16_BITS, None, packed_product.WIDENING),
    Row("products", _OF_MODEL, "AVX2", packed_product.FLOAT32),
    Row("products", _BFLOAT16, "oneDNN's bfloat16", products.ONEDNN),
    Row("products", _FLOAT16, "oneDNN's float16", products.ONEDNN),
    Row("products", _16_BITS, None, widened(products.ONEDNN)),
    Row("products", _ANY, None, products.ONEDNN),
    #
    Row("convolutions", _BFLOAT16, "AMX", direct.ONEDNN),
    Row("convolutions", _OF_MODEL & _BFLOAT16, "AVX512-BF16", packed_convolution.BY_DOT),
    Row("convolutions", _OF_MODEL & _3X3, "AVX2", packed_convolution.WINOGRAD),
    Row("convolutions", _OF_MODEL, "AVX2", packed_convolution.PRODUCT),
    Row("convolutions", _OF_MODEL & _SCALED, None, packed_convolution.PRODUCT),
    Row("convolutions", _BFLOAT16, "oneDNN's bfloat16", direct.ONEDNN),
    Row("convolutions", _FLOAT16, "oneDNN's float16", direct.ONEDNN),
    Row("convolutions", _16_BITS, None, widened(direct.ONEDNN)),
    Row("convolutions", _ANY, None, direct.ONEDNN),
    #
    Row("recurrence", _ANY, None, recurrent.OURS),
    Row("transposed convolutions", _OF_MODEL, "AVX2", transposed.OURS),
    Row("transposed convolutions", _DEPTHWISE, None, transposed.OURS),
    Row("transposed convolutions", _ANY, None, transposed.ONEDNN),
    Row("pooling and interpolate", _ANY, None, resampling.OURS),
    Row("pooling and interpolate", _ANY, None, resampling.ONEDNN),
    Row("batch_norm and prelu", _ANY, None, per_channel.OURS),
    Row("batch_norm and prelu", _ANY, None, per_channel.ONEDNN),
    Row("instance_norm", _OWN_MOMENTS, None, group_norm.OURS),
    Row("instance_norm", _BY_CHANNEL, None, per_channel.OURS),
    Row("instance_norm", _BY_CHANNEL, None, per_channel.ONEDNN),
    #
    Row("rotary", _ANY, None, rotary.OURS),
    Row("gate and scale", _ANY, None, pointwise.OURS),
    Row("pad", _ANY, None, resampling.OURS),
    Row("cat", _ANY, None, copies.CONCATENATE),
    Row("index_copy", _ANY, None, copies.COPY_BY_INDICES),
)


def of(operators: str) -> Callable[[Problem], Iterator[Candidate]]:
    """What gives the candidates for a problem of these operators, best first."""
    rows = [row for row in TABLE if row.operators == operators]
    assert rows, operators
    return partial(_candidates, rows)


def _candidates(rows: list[Row], problem: Problem) -> Iterator[Candidate]:
    for _, condition, needs, candidate in rows:
        if condition.holds(problem) and (needs is None or needs in features()):
            yield candidate
