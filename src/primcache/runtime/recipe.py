"""All that follows from a call's metadata, worked out once and found again by that metadata.

A recipe leads to a key, never to a plan: what the LRU holds is up to the cache alone.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.runtime import destination, library, settings
from primcache.runtime.errors import InplaceError, Unsupported
from primcache.runtime.layout import Meta, coalesce
from primcache.runtime.operator import Lowering, Number, Operand, Operator, Packed, Stage
from primcache.runtime.packing import PackedWeight

# oneDNN's kernels keep some byte offsets in 32 bits.
_MOST_BYTES = 2**31 - 1

known: dict[Hashable, Recipe] = {}
by_shape: dict[Hashable, tuple[tuple[Callable[..., bool], Recipe], ...]] = {}
"""The short cut's index of `known`: recipes, each with a check that tensors fit it."""


def operand_of(value: object) -> Operand:
    if isinstance(value, Tensor):
        return Meta.of(value)
    if isinstance(value, PackedWeight):
        return value._operand
    return None if value is None else Number(type(value))


class Recipe:
    __slots__ = (
        "attributes",
        "default_dtype",
        "family",
        "is_bare",
        "kernel_fits_out",
        "key",
        "lowering",
        "op",
        "operands",
        "out",
        "out_fits",
        "out_is_valid",
        "out_span",
        "refusal",
        "result",
        "slower",
        "spans",
        "threads",
        "torch_fits_out",
        "written",
    )

    lowering: Lowering
    result: Meta

    def __init__(
        self,
        op: Operator,
        values: Sequence[object],
        attributes: tuple[Any, ...],
        out: Tensor | None,
        threads: int,
    ) -> None:
        self.op = op
        self.operands = tuple(map(operand_of, values))
        self.attributes = attributes
        self.threads = threads
        self.default_dtype = torch.get_default_dtype()
        self.refusal: tuple[str, str] | None = None
        self.key = ""
        self.family: Hashable = None
        self.slower = self.is_bare = self.out_is_valid = self.out_fits = False
        self.out = None if out is None else Meta.of(out)
        try:
            self.lowering = op.lower(threads, *self.operands, *attributes)
            self.result = self.lowering.result
            # A plain tuple, which a call unpacks faster than a Meta.
            self.written = (*(self.lowering.computed or self.result),)
            if out is not None:
                self._judge(out)
            self._admit()
        except Unsupported as refusal:
            self.refusal = refusal.reason, refusal.detail

    def _judge(self, out: Tensor) -> None:
        """Settles what metadata can say of the destination. Addresses are judged on every call."""
        assert self.out is not None
        try:
            destination.check_form(self.op, out, self.result.shape, self.result.dtype, inplace=True)
            destination.check_addresses(self.op, out)
        except InplaceError:
            pass
        else:
            self.out_is_valid = True
            self.out_fits = self.out.matches(self.result)
        self.kernel_fits_out = self.out_fits and not self.lowering.computed
        has_dtype = self.out.dtype == self.result.dtype
        self.torch_fits_out = self.out_fits if self.op.family == "softmax" else has_dtype
        self.out_span = self.out.span
        self.spans = [
            (index, operand.span, operand.matches(self.out))
            for index, operand in enumerate(self.operands)
            if isinstance(operand, Meta)
        ]

    def _admit(self) -> None:
        lowering = self.lowering
        metas = self.tensor_metas
        tensors = [self.result, *filter(None, metas)]
        library.require(self.result.dtype)
        if lowering.refusal:
            raise Unsupported(*lowering.refusal)
        tensors += [stage.copy for stage in lowering.stages if stage]
        sizes = [meta.numel * meta.dtype.itemsize for meta in tensors]
        if not all(sizes):
            raise Unsupported("empty")
        if (largest := max(sizes)) > _MOST_BYTES:
            raise Unsupported("too-large", f"{largest} bytes in one tensor")

        stages = [
            (index, _canonical(stage, self.operands[index]))
            for index, stage in enumerate(lowering.stages)
            if stage
        ]
        whole = repr((self.op.name, self.threads, lowering.work, stages))
        self.key = hashlib.blake2b(whole.encode(), digest_size=16).hexdigest()
        forms = [(meta.dtype, meta.order) if meta else None for meta in metas]
        self.family = (self.op.name, self.threads, self.attributes, lowering.family, *forms)
        self.is_bare = not (stages or lowering.computed or Packed in map(type, self.operands))
        copies_result = self.out is not None and not self.out_fits and self.op.into is not None
        self.slower = lowering.slower or (copies_result and self.out_is_valid)

    @property
    def tensor_metas(self) -> list[Meta | None]:
        return [tensor_meta(operand) for operand in self.operands]


def tensor_meta(operand: Operand) -> Meta | None:
    if isinstance(operand, Packed):
        return operand.values
    return operand if isinstance(operand, Meta) else None


def _canonical(stage: Stage, operand: Operand) -> Hashable:
    source = stage.view or tensor_meta(operand)
    if source is None:
        return None
    copy = stage.copy
    strides = coalesce(copy.shape, copy.order, source.strides_in(copy.shape))
    return source.dtype, strides, stage.factor


def remember(signature: Hashable, recipe: Recipe) -> None:
    # Starting afresh keeps hits free of any bookkeeping; a recipe is cheap to work out again.
    if len(known) >= max(4096, 4 * settings.process.capacity):
        forget_all()
    known[signature] = recipe


def forget_all() -> None:
    known.clear()
    by_shape.clear()
