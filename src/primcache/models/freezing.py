"""Lets go of a model's plain weights, and gives them back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from primcache.core import heap, library
from primcache.core.dtypes import FLOATS
from primcache.core.front import front
from primcache.models import modules, registry
from primcache.models.frozen import Contents, FrozenWeight, contents_of, first_format, refuse
from primcache.pytorch import compat
from primcache.pytorch.tensors import dtype_of, meta_of


def freeze(model: nn.Module, taken: set[nn.Module]) -> None:
    """Packs the weights of `taken` one by one, and releases those that no other module needs."""
    owners: defaultdict[int, list[Any]] = defaultdict(list)
    for module in model.modules():
        if module in taken and modules.storage_of(module) and _can_pack(module.weight):
            owners[id(module.weight)].append(module)
    shared = _shared(model, owners)
    for key, group in owners.items():
        precision, storages = group[0]._primcache_precision, {*map(modules.storage_of, group)}
        if key in shared or len(storages) > 1:
            for module in group:
                _pack(module)
            continue
        is_transposed = storages == {registry.TRANSPOSED}
        frozen = FrozenWeight.of(Contents(group[0].weight, precision, is_transposed))
        registry.forget([group[0].weight])
        for module in group:
            module.weight = frozen
            modules.take(module, precision, is_frozen=True)
        heap.trim()
    for module in model.modules():
        if _frozen_names(module) and not compat.load_hook_ids(module, _refuse_loading):
            module.register_load_state_dict_pre_hook(_refuse_loading)


def thaw(model: nn.Module) -> None:
    """Makes every frozen weight an ordinary parameter. Those that were tied are tied again."""
    thawed: dict[Contents, nn.Parameter] = {}
    for module in model.modules():
        compat.remove_load_hook(module, _refuse_loading)
        for name, weight in list(module.named_parameters(recurse=False)):
            if contents := contents_of(weight):
                if contents not in thawed:
                    thawed[contents] = contents.parameter()
                setattr(module, name, thawed[contents])


def _can_pack(weight: Any) -> bool:
    is_plain = type(weight) is nn.Parameter and front.is_plain(weight) and weight.numel() > 0
    return is_plain and dtype_of(weight.dtype) in FLOATS and library.loaded() is not None


def _pack(module: Any) -> None:
    derivation = modules.storage_of(module)
    assert derivation is not None
    entry = registry.current(derivation, (module.weight,), precision=module._primcache_precision)
    if entry and module.weight.dim() == 2:
        entry.weight._buffer(first_format(entry.weight))


def _shared(model: nn.Module, owners: Mapping[int, list[Any]]) -> set[int]:
    """The weights whose memory the model also holds elsewhere, as a tied embedding does."""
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
