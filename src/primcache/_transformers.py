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


def register_once_transformers_is_imported() -> None:
    """Either of its two modules may be imported long before the other."""
    for host, register in (
        ("transformers.modeling_utils", partial(_register, "AttentionInterface", _attention)),
        ("transformers.masking_utils", partial(_register, "AttentionMaskInterface", _mask)),
    ):
        if sys.modules.get(host):
            register(importlib.import_module(host))  # waits for a thread that is still importing it
        else:
            wrapt.register_post_import_hook(register, host)


def _register(interface: str, function: Any, host: ModuleType) -> None:
    if hasattr(host, interface):  # an old release has none
        getattr(host, interface).register(NAME, function)


def _implementation() -> Any:
    # Statements, since Dynamo traces this. The order is that of `_stored.load_operators`.
    import primcache.ops
    import primcache.models.hugging_face  # isort: skip

    return primcache.models.hugging_face


def _attention(*positional: Any, **named: Any) -> Any:
    return _implementation().attention(*positional, **named)


def _mask(*positional: Any, **named: Any) -> Any:
    return _implementation().mask(*positional, **named)
