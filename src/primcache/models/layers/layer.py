"""What there is to know about one kind of layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled
from torch.fx import Node

from primcache.core import settings
from primcache.core.operator import Call, Operator
from primcache.models.frozen import contents_of, refuse_gradient
from primcache.models.weights.registry import Derivation, Source
from primcache.observe import setbacks
from primcache.observe.calls import call_site
from primcache.pytorch.compat import is_in_forward_ad, is_transforming
from primcache.pytorch.dispatch import call
from primcache.pytorch.fallback import needs_gradient

Derived = tuple[Any, Any]
"""A layer's packed weight, and any bias that was derived with it."""
Forward = Callable[..., Any]


class Layer(NamedTuple):
    function: Callable[..., Tensor]
    """Computes the layer from a model's live parameters, with gradients if they are needed."""
    modules: Mapping[str, Forward] = {}
    """The classes that are this layer. By name, so that transformers need not be installed."""
    lower: Callable[[Node], None] | None = None
    """Puts `function` in the place of a graph's node, if that node is this layer."""
    call: Callable[..., Call] | None = None
    """What it comes to in a run. Takes what is `Derived`, then the function's arguments."""
    source: Callable[..., Source] | None = None
    """What its weight is packed from. It only regroups the arguments, so it takes nodes too."""
    is_intact: Callable[[Any], bool] | None = None
    """Whether the attributes that a module's own ``forward`` calls are still the usual ones."""
    storage: Mapping[str, Derivation] = {}
    """For those of its classes whose ``weight`` is packed, how that is stored."""
    traced: Mapping[str, Forward] = {}
    """For the same classes, what Dynamo traces of a module that is frozen or has a precision."""
    recognises: Callable[[type], bool] | None = None
    """Whether a class of any name is this layer. `modules` then has one entry, for all such."""
    takes_any_call: bool = False
    """Whether what stands for ``forward`` gets every call, and not just those with one tensor."""
    is_own: bool = False
    """Whether oneDNN has no kernel for it, so that it stays with torch on oneDNN's route."""


def layer_of(op: Operator, **fields: Any) -> Layer:
    """The layer whose function takes an operator's operands, and then its attributes."""
    count, is_own = len(op.operands), fields.get("is_own")

    def function(*values: Any) -> Tensor:
        # The model asked for no kernel of ours, so this is no fallback.
        if is_own and settings.current().keeps_to_onednn:
            return op.reference(*values)
        return call(op, values[:count], values[count:])

    function.__name__ = function.__qualname__ = op.name
    return Layer(function, call=lambda _, *values: (op, values[:count], values[count:]), **fields)


def defined_as(function: object) -> str | None:
    """The full name under which a function was written. A wrapper can't borrow it."""
    if type(function) is not FunctionType:
        return None
    return f"{function.__globals__.get('__name__')}.{function.__qualname__}"


def method_defined_as(method: object, owner: object) -> str | None:
    """`defined_as`, for a method that is bound to `owner`."""
    is_bound = type(method) is MethodType and method.__self__ is owner
    return defined_as(getattr(method, "__func__", None)) if is_bound else None


def reads_afresh(weight: object, *others: object) -> bool:
    """Autograd must see the parameters themselves, to reach them and to catch writes to them."""
    if not (is_grad_enabled() and needs_gradient((weight, *others))):
        return is_transforming() or is_in_forward_ad()
    if contents_of(weight):
        refuse_gradient()
    setbacks.note("gradient", call_site)
    return True
