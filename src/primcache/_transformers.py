"""Makes ``attn_implementation="primcache"`` known to transformers, whichever is imported first.

Nothing else of the package, nor torch, is imported until a model uses it.
"""

from __future__ import annotations

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

import wrapt

NAME = "primcache"
_CHOOSING = "get_correct_attn_implementation"


def register_once_transformers_is_imported() -> None:
    """Either of its two modules may be imported long before the other."""
    for host, register in (
        ("transformers.modeling_utils", _register_attention),
        ("transformers.masking_utils", partial(_register, "AttentionMaskInterface", _mask)),
    ):
        if sys.modules.get(host):
            register(importlib.import_module(host))  # waits for a thread that is still importing it
        else:
            wrapt.register_post_import_hook(register, host)


def _register(interface: str, function: Any, host: ModuleType) -> None:
    if hasattr(host, interface):  # an old release has none
        getattr(host, interface).register(NAME, function)


def _register_attention(host: ModuleType) -> None:
    _register("AttentionInterface", _attention, host)
    if hasattr(getattr(host, "PreTrainedModel", None), _CHOOSING):
        wrapt.wrap_function_wrapper(host.PreTrainedModel, _CHOOSING, _choose)


def _choose(choose: Any, model: Any, positional: Any, named: Any) -> Any:
    """Gives eager attention to a model that would look for the name in a list of its own.

    transformers accepts a registered name for every model, and has no hook for declining one.
    """
    chosen = choose(*positional, **named)
    if chosen != NAME:
        return chosen
    from primcache.models.hugging_face_code import lists_its_implementations

    bases = (cls for cls in type(model).__mro__ if hasattr(cls, _CHOOSING))
    if not any(lists_its_implementations(cls.__module__) for cls in bases):
        return NAME
    _leave_to_eager(model.config)
    return "eager"


def _leave_to_eager(config: Any) -> None:
    """A part with a configuration of its own need not be a model, and then is never asked."""
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        if part._attn_implementation == NAME:
            part._attn_implementation = "eager"


def _implementation() -> Any:
    # Statements, since Dynamo traces this. The order is that of `_stored.load_operators`.
    import primcache.ops
    import primcache.models.hugging_face  # isort: skip

    return primcache.models.hugging_face


def _attention(*positional: Any, **named: Any) -> Any:
    return _implementation().attention(*positional, **named)


def _mask(*positional: Any, **named: Any) -> Any:
    return _implementation().mask(*positional, **named)
