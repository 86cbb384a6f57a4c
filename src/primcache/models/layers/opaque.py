"""A layer as one node of a traced graph, so that it keeps its precision and its packed weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from primcache.models.frozen import HANDLE_OPERATORS

_library = torch.library.Library("primcache", "FRAGMENT")


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def with_precision(precision: str | None) -> dict[str, str]:
    """The keyword arguments of a lowered node. Without one, it takes the backend's precision."""
    return {"precision": precision} if precision else {}


def layer_operator(
    name: str, arguments: str, layer: Callable[..., Tensor], reference: Callable[..., Tensor]
) -> Any:
    """Registers ``torch.ops.primcache.NAME``, which has no gradient.

    It takes an input, a weight, a bias, `arguments`, a precision and autocast's dtype. `layer`
    gets all but the last, and `reference` all but the last two.
    """

    def kernel(*values: Any) -> Tensor:
        with torch.autocast("cpu", values[-1], enabled=values[-1] is not None):
            return layer(*values[:-1])

    def fake(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        tensors = input, weight.contiguous() if 0 in weight.stride() else weight, bias
        cast = (each if each is None or rest[-1] is None else each.to(rest[-1]) for each in tensors)
        return reference(*cast, *rest[:-2])

    tensors, last = (
        "Tensor input, Tensor weight, Tensor? bias",
        "str? precision, ScalarType? autocast",
    )
    _library.define(f"{name}({tensors}, {arguments}, {last}) -> Tensor")
    _library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"primcache::{name}", fake, lib=_library)
    operator = getattr(torch.ops.primcache, name).default
    HANDLE_OPERATORS.add(operator)
    return operator
