"""Which of a model's modules are captured, each as a whole."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from primcache.pytorch import compat

_FEWEST_WEIGHTS = 3
"""A part with fewer matrices or filters, such as a pooler, would not repay the time of a trace."""


def blocks_of(model: nn.Module, left: Collection[nn.Module]) -> set[nn.Module]:
    """A model's repeated blocks and its other large parts, or else the whole of it.

    None of them holds a module that is `left`.
    """
    return set(_blocks(model, left, fewest_weights=0))


def parts_of(block: nn.Module) -> set[nn.Module]:
    """What to try in place of a block that can't be captured."""
    return {it for child in block.children() for it in _blocks(child, (), fewest_weights=2)}


def _blocks(
    module: nn.Module, left: Collection[nn.Module], fewest_weights: int
) -> Iterator[nn.Module]:
    if not any(map(_repeated_in, module.modules())) and _can_be_whole(module, left):
        if len(_weights(module)) >= fewest_weights:
            yield module
        return
    repeated = _repeated_in(module)
    for child in module.children():
        if child in repeated and _can_be_whole(child, left):
            yield child
        else:
            yield from _blocks(child, left, fewest_weights or _FEWEST_WEIGHTS)


def _repeated_in(module: nn.Module) -> list[nn.Module]:
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    blocks = [child for child in module if child is not None and _is_block(child)]
    kinds = [type(block).__name__ for block in blocks]
    is_list = isinstance(module, nn.ModuleList)
    return [it for it, kind in zip(blocks, kinds, strict=True) if is_list or kinds.count(kind) > 1]


def _is_block(module: nn.Module) -> bool:
    """Images are better off in one program, which keeps them in one layout from end to end."""
    ranks = [weight.dim() for weight in _weights(module)]
    return _has_forward(module) and ranks.count(2) >= 2 and max(ranks) < 4


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return [
        weight
        for inner in module.modules()
        if not isinstance(inner, nn.Embedding | LazyModuleMixin)
        for weight in inner.parameters(recurse=False)
        if weight.dim() > 1
    ]


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and "forward" not in vars(module)


def _can_be_whole(module: nn.Module, left: Collection[nn.Module]) -> bool:
    # Each of these has a class that is made or changed for it alone.
    has_own_class = parametrize.is_parametrized(module) or isinstance(
        module, LazyModuleMixin | torch.fx.GraphModule | torch.jit.ScriptModule
    )
    if has_own_class or compat.is_compiled(module) or not _has_forward(module):
        return False
    return not any(inner in left for inner in module.modules())
