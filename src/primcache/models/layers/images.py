"""When a module that works on images goes to a kernel of ours."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from primcache.core import settings
from primcache.core.dtypes import FLOATS
from primcache.models.graph import nodes
from primcache.models.layers.layer import Forward
from primcache.pytorch.compat import is_in_forward_ad, is_transforming
from primcache.pytorch.fallback import needs_gradient
from primcache.pytorch.tensors import torch_dtype

_FLOATS = frozenset(map(torch_dtype, FLOATS))


def _suits(module: Any, input: Tensor, least: int) -> bool:
    is_plain = input.is_cpu and input.layout == torch.strided and not input.is_nested
    if not (is_plain and input.numel() >= least and input.dtype in _FLOATS):
        return False
    if torch.is_grad_enabled() and needs_gradient([input, *module.parameters()]):
        return False
    return not (is_transforming() or is_in_forward_ad() or settings.current().keeps_to_onednn)


def where_faster(forward: Callable[[Any, Tensor], Tensor | None], least: int) -> Forward:
    """The module's own ``forward`` has every other call, and those for which this gives None.

    With fewer than `least` elements, working out a new shape takes longer than the kernel saves.
    A backward pass would compute the result again, and oneDNN would build code for each size.
    """

    def choose(module: Any, input: Tensor) -> Tensor:
        result = forward(module, input) if _suits(module, input, least) else None
        if result is not None:
            return result
        return module._primcache_original.forward(module, input)

    return choose


def shows_its_layout(images: Node, rank: int) -> bool:
    """With one channel or position, eager goes by strides that a program doesn't keep."""
    form = nodes.form(images)
    return form is not None and 1 not in (form.shape[-rank - 1], math.prod(form.shape[-rank:]))


def is_torchs_own(module: Any) -> bool:
    """A subclass may have replaced a helper that ``forward`` calls."""
    return bool(module._primcache_original.__module__.startswith("torch.nn.modules."))
