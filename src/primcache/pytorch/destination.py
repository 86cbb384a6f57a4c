"""The rules for writing into a caller's tensor. Every check comes before any write.

A kernel writes straight into a destination whose dtype and strides it takes, and which overlaps no
input or is exactly one that it may overwrite. Any other call is computed in a temporary tensor and
then copied. Either way, the destination's version counter advances.
"""

from __future__ import annotations

import torch
from torch import Tensor

from primcache.core.aliasing import distinct_addresses
from primcache.core.errors import InplaceError
from primcache.core.layout import Dims
from primcache.core.operator import Operator
from primcache.pytorch import compat
from primcache.pytorch.tensors import meta_of


def check_form(op: Operator, out: Tensor, shape: Dims, dtype: torch.dtype, inplace: bool) -> None:
    """Refuses a destination of the wrong shape or dtype. Traceable."""
    if out.shape != shape and (inplace or out.numel()):
        raise InplaceError(
            f"{op.name}: expected a destination of shape {tuple(shape)}, got {tuple(out.shape)}"
        )
    if out.dtype != dtype and not (op.casts_result and _kind(out.dtype) >= _kind(dtype)):
        raise InplaceError(
            f"{op.name}: expected a destination that can take the result's dtype {dtype}, "
            f"got {out.dtype}"
        )


def _kind(dtype: torch.dtype) -> int:
    """``torch.can_cast`` allows a cast to an equal or higher kind, but can't be traced."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def check_writable(op: Operator, out: Tensor) -> None:
    """Refuses a destination that autograd or inference mode protects."""
    if out.requires_grad and torch.is_grad_enabled():
        viewed = compat.base_of(out)
        base = out if viewed is None else viewed
        if (base.is_leaf and base.requires_grad) or out.is_leaf:
            found = "a leaf" if base is out else "a view of a leaf"
            raise InplaceError(
                f"{op.name}: expected a destination that autograd may overwrite, "
                f"got {found} that requires grad"
            )
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise InplaceError(
            f"{op.name}: expected a normal tensor as the destination outside inference mode, "
            "got an inference tensor"
        )


def check_addresses(op: Operator, out: Tensor) -> None:
    """Refuses a destination whose elements share an address."""
    if out.layout != torch.strided or out.is_contiguous():
        return
    distinct = distinct_addresses(meta_of(out))
    if distinct != out.numel():
        raise InplaceError(
            f"{op.name}: expected a destination whose {out.numel()} elements have an address "
            f"each, got {distinct} addresses (shape {tuple(out.shape)}, strides {out.stride()})"
        )


def check(op: Operator, out: Tensor, result: Tensor, inplace: bool) -> None:
    """Every rule, for a result that has been computed elsewhere."""
    check_writable(op, out)
    if out.device != result.device:
        raise InplaceError(
            f"{op.name}: expected a destination on {result.device}, got one on {out.device}"
        )
    if not out.is_nested:
        check_form(op, out, result.shape, result.dtype, inplace)
        check_addresses(op, out)


def deliver(out: Tensor, result: Tensor) -> Tensor:
    """Copies a result into a destination that has passed the checks."""
    if not out.is_nested and out.shape != result.shape:
        out.resize_(result.shape)
        if out.layout == torch.strided and not result.is_contiguous():
            out.as_strided_(result.shape, result.stride())
    return out.copy_(result)
