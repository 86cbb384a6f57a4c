"""Lets go of a model's plain weights, and gives them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from primcache.core import heap, library
from primcache.core.dtypes import FLOATS
from primcache.core.front import front
from primcache.models import modules, recognition
from primcache.models.frozen import Contents, FrozenWeight, contents_of, first_format
from primcache.models.read_only import StateValue, refuse
from primcache.models.weights import registry
from primcache.pytorch import compat
from primcache.pytorch.tensors import dtype_of, meta_of


def freeze(model: nn.Module, taken: set[nn.Module], left: set[nn.Module]) -> None:
    """Packs the weights of `taken` one by one, and releases those that no other module needs.

    An embedding that is tied to one reads its rows from the packed form, unless it is in `left`.
    """
    owners: defaultdict[int, list[Any]] = defaultdict(list)
    for module in model.modules():
        if module in taken and recognition.storage_of(module) and _can_pack(module.weight):
            owners[id(module.weight)].append(module)
    if not owners:
        # Options are read from the modules, so an LSTM alone must show that it was frozen.
        if not any(map(contents_of, model.parameters())):
            for module in taken:
                modules.take(module, getattr(module, "_primcache_precision", None), is_frozen=True)
        return
    readers = {key: [*group] for key, group in owners.items()}
    for table in model.modules():
        # With `max_norm`, reading a row writes to it.
        if isinstance(table, nn.Embedding) and table not in left and table.max_norm is None:
            group = owners.get(id(table.weight))
            if group and recognition.storage_of(group[0]) is registry.AS_STORED:
                readers[id(table.weight)].append(table)
    shared = _shared(model, readers)
    for key, group in owners.items():
        precision, storages = group[0]._primcache_precision, {*map(recognition.storage_of, group)}
        weight = group[0].weight
        if key in shared or len(storages) > 1:
            for module in group:
                _pack(module)
        else:
            contents = Contents(weight, precision, storages == {registry.TRANSPOSED})
            registry.forget([weight])
            FrozenWeight.take_over(weight, contents)
            heap.trim()
        for module in group:
            modules.take(module, precision, is_frozen=True)


def thaw(holders: Iterable[nn.Module]) -> None:
    """Makes the frozen weights of these modules, and not of their children, ordinary again."""
    for module in holders:
        for weight in module.parameters(recurse=False):
            if isinstance(weight, FrozenWeight) and (contents := contents_of(weight)):
                weight.thaw(contents.values())


def guard(model: nn.Module) -> None:
    """Prepares just those modules that have a frozen weight for casts and state dictionaries."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            if contents := contents_of(module.weight):
                modules.take(module, contents.packed.precision, is_frozen=True)
            elif isinstance(module, modules.Optimized) and module._primcache_is_frozen:
                modules.release(module)
        compat.remove_hook(module, _refuse_loading)
        compat.remove_hook(module, _protect_state)
        if any(isinstance(weight, FrozenWeight) for weight in module.parameters()):
            module.register_load_state_dict_pre_hook(_refuse_loading)
            module.register_state_dict_post_hook(_protect_state)


def _can_pack(weight: Any) -> bool:
    is_plain = type(weight) is nn.Parameter and front.is_plain(weight) and weight.numel() > 0
    return is_plain and dtype_of(weight.dtype) in FLOATS and library.loaded() is not None


def _pack(module: Any) -> None:
    derivation = recognition.storage_of(module)
    assert derivation is not None
    entry = registry.current(derivation, (module.weight,), precision=module._primcache_precision)
    if entry and module.weight.dim() == 2:
        entry.weight._buffer(first_format(entry.weight))


def _shared(model: nn.Module, owners: Mapping[int, list[Any]]) -> set[int]:
    """The weights whose memory the model also holds elsewhere, such as in a view."""
    spans = []
    for module in model.modules():
        loose = [(name, each) for name, each in vars(module).items() if isinstance(each, Tensor)]
        held = (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
            *loose,
        )
        for name, tensor in held:
            if front.is_plain(tensor):
                is_own = name == "weight" and module in owners.get(id(tensor), ())
                start = compat.address(tensor)
                spans.append((start, start + meta_of(tensor).span, id(tensor) if is_own else 0))
    shared: set[int] = set()
    reaching: list[tuple[int, int]] = []
    for start, end, key in sorted(set(spans)):
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        shared.update(*((key, other) for _, other in reaching))
        reaching.append((end, key))
    return shared


def _frozen_names(module: nn.Module) -> list[str]:
    named = module.named_parameters(remove_duplicate=False)
    return [name for name, weight in named if isinstance(weight, FrozenWeight)]


def _refuse_loading(module: nn.Module, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    """Refuses before anything is loaded, where torch would go on with the other parameters.

    Stored pickles name this function: it must keep its name and module.
    """
    replaces = metadata.get("assign_to_params_buffers")
    if not replaces and any(prefix + name in state for name in _frozen_names(module)):
        refuse("write")


def _protect_state(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Makes every parameter read-only, so that a loop that writes to them all stops at the first.

    A buffer is left, since ``load_state_dict(assign=True)`` would hand it on as it is.
    Stored pickles name this function: it must keep its name and module.
    """
    weights = {prefix + name: it for name, it in module.named_parameters(remove_duplicate=False)}
    own = {name: state[name] for name in weights if name in state}
    # Whoever saves the state finds tied weights by their memory.
    unpacked: dict[int, Tensor] = {}
    for name, value in own.items():
        # A module that is not ours has given it without memory, as a parametrization's does.
        if value is not weights[name] and (contents := contents_of(value)):
            own[name] = value = StateValue(contents.values())
        if type(value) is StateValue and contents_of(weights[name]):
            state[name] = unpacked.setdefault(id(weights[name]), value)
    if any(type(value) is StateValue for value in own.values()):
        for name, value in own.items():
            if type(value) is Tensor and value.layout is torch.strided and not value.is_quantized:
                state[name] = StateValue(value)
