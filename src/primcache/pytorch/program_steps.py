"""What Python does for a step of a program, when ``native/python/program.cpp`` asks."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from primcache.core.binding import Binding, Signature
from primcache.core.front import front
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Number, Operand, Packed
from primcache.core.program import Hole, Step
from primcache.observe.calls import at_site
from primcache.pytorch import compat
from primcache.pytorch.packing import values_of
from primcache.pytorch.repair import repair
from primcache.pytorch.tensors import dtype_of, over

Form = tuple[Dims, Dims, torch.dtype]
Described = Form | Packed | type | None
"""An operand without its data. A number or None is described by its type."""


class Arenas(threading.local):
    arena: Tensor | None = None
    """The memory in which this thread's latest program kept its intermediate results."""


def new_arena(size: int) -> Tensor:
    return compat.allocate((size,), (1,), torch.uint8)


def _meta(form: Form) -> Meta:
    return Meta(form[0], form[1], dtype_of(form[2]))


def _operand(described: Described) -> Operand:
    if described is None or described is type(None):
        return None
    if isinstance(described, type):
        return Number(described)
    return described if isinstance(described, Packed) else _meta(described)


def _filled(attributes: Any, holes: Sequence[float]) -> Any:
    if type(attributes) is Hole:
        return holes[attributes.position]
    if type(attributes) is tuple:
        return tuple(_filled(each, holes) for each in attributes)
    return attributes


def bind(step: Step, holes: Sequence[float], operands: Sequence[Described], *route: Any) -> Binding:
    attributes = _filled(step.attributes, holes)
    return Binding(Signature(step.op, tuple(map(_operand, operands)), attributes, *route))


def resize(original: Binding, operands: Sequence[Described], key: bytes) -> Binding:
    return original.resized(tuple(map(_operand, operands)), key)


def tensor_in(owner: Tensor, offset: int, form: Form) -> Tensor:
    """A tensor that starts `offset` bytes after another's first element."""
    start = int(owner.storage_offset()) * owner.itemsize + offset
    return over(owner.untyped_storage(), start // form[2].itemsize, _meta(form))


def run_step(step: Step, binding: Binding, operands: Sequence[Any], result: Tensor) -> None:
    """Makes a single call of a step that needs torch, for a copy or for all of it."""
    op, _, attributes, _, keeps_to_onednn = binding.signature
    # The model asked for no kernel of ours, so none is missed on oneDNN's route.
    is_unasked = step.is_glue or (keeps_to_onednn and op.gradient is None)
    if binding.refusal and is_unasked:
        result.copy_(op.reference(*map(values_of, operands), *attributes))
    else:
        result.copy_(at_site(step.site, front.call, op, tuple(operands), attributes, None, False))


def repair_step(_: Step, binding: Binding, operands: Sequence[Any], result: Tensor) -> None:
    repair(binding, operands, result)
