"""All that follows from a signature, worked out once: its problem, solution and key.

A binding leads to a key, and holds no plan that took any building: those are the cache's.
"""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from primcache.core import library, native
from primcache.core.dtypes import FLOATS
from primcache.core.errors import Unsupported
from primcache.core.layout import Meta, coalesce
from primcache.core.operator import (
    Candidate,
    Operand,
    Operator,
    Packed,
    Problem,
    Solution,
    Stage,
    tensor_meta,
)
from primcache.core.primitive import MOST_BYTES
from primcache.observe import calls


class Signature(NamedTuple):
    """What a caller passed, without data."""

    op: Operator
    operands: tuple[Operand, ...]
    attributes: tuple[Any, ...]
    threads: int
    keeps_to_onednn: bool = False

    def describe(self, key: str = "", impl: str = "") -> calls.Call:
        names = (name.rstrip("?") for name in self.op.operands)
        operands = dict(zip(names, map(_describe, self.operands), strict=True))
        attributes = dict(zip(self.op.attributes, self.attributes, strict=True))
        route = "onednn" if self.keeps_to_onednn else "fastest"
        return calls.Call(self.op.name, operands, attributes, self.threads, route, key, impl)


class Binding:
    """Has either a `refusal`, which is a fallback's reason and detail, or all the rest."""

    solution: Solution
    impl: str
    key: bytes
    """For a sizeless solution, `front.know` mixes the sizes into it."""
    family: bytes
    sizeless_plan: native.Plan | None = None

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.refusal: tuple[str, str] | None = None
        self.choosing_seconds = 0.0
        """Spent by oneDNN on choosing kernels, and not yet counted as part of a build."""
        self._problem: Problem | None = None
        self._description: calls.Call | None = None
        try:
            self._solve()
        except Unsupported as refusal:
            self.refusal = refusal.reason, refusal.detail

    def resized(self, operands: tuple[Operand, ...], key: bytes) -> Binding:
        """For operands at which the front has found its sizeless solution to hold."""
        op, _, attributes, threads, keeps_to_onednn = self.signature
        new = object.__new__(Binding)
        new.__dict__ = vars(self).copy()
        new.signature = Signature(op, operands, attributes, threads, keeps_to_onednn)
        new.key, new._problem, new._description = key, None, None
        return new

    @property
    def problem(self) -> Problem:
        if self._problem is None:
            op, operands, attributes, threads, _ = self.signature
            self._problem = op.problem(threads, *operands, *attributes)
        return self._problem

    def _solve(self) -> None:
        op, operands, attributes, threads, keeps_to_onednn = self.signature
        metas, dtype = [tensor_meta(operand) for operand in operands], self.problem.result.dtype
        if dtype not in FLOATS or not library.loaded():
            library.require(dtype)
        _require_sizes([self.problem.result, *metas])

        # Not the exception itself, whose traceback would keep the caller's tensors in a cycle.
        refusal = None
        for candidate in op.candidates(self.problem):
            try:
                if candidate.name == "onednn":
                    if refusal and not library.runs(dtype):  # the widened call's is the true cause
                        continue
                    library.require(dtype)
                elif keeps_to_onednn:
                    continue
                self._adopt(candidate)
            except Unsupported as unsupported:
                refusal = unsupported.reason, unsupported.detail
            else:
                forms = [(meta.dtype, meta.order) if meta else None for meta in metas]
                family = op.name, threads, attributes, self.problem.family, forms
                self.family = _digest(repr(family))
                return
        raise Unsupported(*refusal or ("unimplemented", "no kernel takes this call"))

    def _adopt(self, candidate: Candidate) -> None:
        op, operands, _, threads, _ = self.signature
        solution = self.solution = candidate.solve(self.problem)
        solution.steps.threads = threads
        _require_sizes([stage.copy for stage in solution.stages if stage])

        # A refusal must come now: once a program has begun, calls have been counted.
        start = time.perf_counter()
        names = {each: native.choose(each).name for each in solution.steps.primitives}
        self.choosing_seconds = time.perf_counter() - start
        self.impl = candidate.name
        if self.impl == "onednn":
            # Reorders and binary primitives may only prepare for the main kernel.
            main = min(names, key=lambda each: (each.kind == "reorder", each.kind == "binary"))
            self.impl = names[main]

        kinds = [type(step).__name__ for step in solution.steps.items]
        stages = list(map(_canonical, solution.stages, operands)) if any(solution.stages) else []
        self.key = _digest(json.dumps((op.name, threads, kinds, vars(solution.steps), stages)))

    def describe(self) -> calls.Call:
        if self._description is None:
            self._description = self.signature.describe(self.key[:8].hex(), self.impl)
        return self._description

    def is_same_with(self, attributes: Mapping[str, Any]) -> bool:
        """Whether these attributes, in place of its own, would give the same problem."""
        op, operands, _, threads, _ = self.signature
        try:
            return op.problem(threads, *operands, *attributes.values()) == self.problem
        except Unsupported:
            return False


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _require_sizes(metas: list[Meta | None]) -> None:
    sizes = [meta.numel * meta.dtype.itemsize for meta in metas if meta]
    if not all(sizes):
        raise Unsupported("empty")
    if (largest := max(sizes, default=0)) > MOST_BYTES:
        raise Unsupported("too-large", f"{largest} bytes in one tensor")


def _canonical(stage: Stage | None, operand: Operand) -> object:
    if stage is None or (source := stage.view or tensor_meta(operand)) is None:
        return stage is None
    copy = stage.copy
    strides = coalesce(copy.shape, copy.order, source.strides_in(copy.shape))
    return source.dtype, strides, stage.factor


def _describe(operand: Operand) -> calls.Operand:
    meta = tensor_meta(operand)
    if meta is None:
        return calls.Operand("none" if operand is None else "number")
    order = meta.order
    has_gaps = bool(meta.numel) and not meta.is_dense_in(order)
    plain = calls.Operand("tensor", meta.dtype.name, meta.shape, meta.strides, order, has_gaps)
    if isinstance(operand, Packed):
        return plain._replace(form="packed", dtype=operand.stored.name, of_model=operand.of_model)
    return plain
