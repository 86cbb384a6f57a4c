"""Copies of a model and its inputs, so that no run can disturb the user's or another run's."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from primcache.accuracy._values import tensors
from primcache.pytorch import compat

Inputs = tuple[Any, ...] | Mapping[str, Any]
Conversion = Callable[[Tensor], Tensor]


class Subject(NamedTuple):
    """A model with the arguments of one call."""

    model: nn.Module
    inputs: Inputs

    def copy(self, convert: Conversion = lambda tensor: tensor) -> Subject:
        """A deep copy with every tensor, registered or not, passed through `convert`."""
        loose = list(tensors(self.inputs, "").values())
        for module in self.model.modules():
            attributes = dict(vars(module))
            attributes.pop("_parameters", None)
            attributes.pop("_buffers", None)
            loose += tensors(attributes, "").values()
        registered = set(map(id, (*self.model.parameters(), *self.model.buffers())))
        # Filling the memo also gets deepcopy past tensors with a history, which it refuses.
        memo = _copies((tensor for tensor in loose if id(tensor) not in registered), convert)
        memo |= {id(each): each.detach().clone() for each in self.model.buffers() if each.grad_fn}
        model, inputs = copy.deepcopy((self.model, self.inputs), memo)
        model.zero_grad()
        # Module.to would turn complex parameters real, and takes no function.
        return Subject(compat.convert_tensors(model, convert), inputs)

    def tensors(self, *, buffers: bool = True) -> list[Tensor]:
        given = [*self.model.parameters(), *tensors(self.inputs, "").values()]
        return [*given, *self.model.buffers()] if buffers else given


def _copies(originals: Iterable[Tensor], convert: Conversion) -> dict[int, Any]:
    """Converted copies by the id of the original. Views keep their strides and their overlap."""
    copies: dict[int, Any] = {}
    by_storage: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in originals:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if is_plain and not (tensor.is_nested or tensor.is_quantized) and tensor.numel():
            place = tensor.untyped_storage().data_ptr(), tensor.device
            by_storage[_kind(tensor), place].append(tensor)
        else:
            copies[id(tensor)] = convert(tensor.detach().clone()).requires_grad_(
                tensor.requires_grad
            )
    for views in by_storage.values():
        start = min(int(view.storage_offset()) for view in views)
        length = max(map(_end, views)) - start
        memory = convert(views[0].detach().as_strided((length,), (1,), start).clone())
        for view in views:
            twin = memory.as_strided(view.shape, view.stride(), view.storage_offset() - start)
            copies[id(view)] = twin.detach().requires_grad_(view.requires_grad)
    return copies


def _kind(tensor: Tensor) -> tuple[torch.dtype, bool, bool]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _end(view: Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return int(view.storage_offset()) + reach + 1


def cast_to(dtype: torch.dtype | None) -> Conversion:
    return lambda tensor: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor


def widen(tensor: Tensor) -> Tensor:
    """On the CPU, and in float64 or complex128 unless it holds integers."""
    tensor = tensor.cpu()
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def nudge(precision: torch.dtype, seed: int) -> Conversion:
    """Moves values by about one rounding: the same problem, with other rounding errors."""
    generator = torch.Generator().manual_seed(seed)

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        steps = torch.empty(tensor.shape, dtype=torch.float64).uniform_(-1, 1, generator=generator)
        moved = (widen(tensor) * (1 + steps * torch.finfo(precision).eps)).to(tensor)
        # Whole numbers stay: they are masks, labels and counts, which mean something else if moved.
        return torch.where(tensor == tensor.round(), tensor, moved)

    return convert
