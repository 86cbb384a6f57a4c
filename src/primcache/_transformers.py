"""Makes ``attn_implementation="primcache"`` known to transformers, whichever is imported first.

Nothing else of the package, nor torch, is imported until a model uses it.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

import wrapt

NAME = "primcache"
_HOST = "transformers.modeling_utils"


def register_once_transformers_is_imported() -> None:
    if sys.modules.get(_HOST):
        _register(importlib.import_module(_HOST))  # waits for a thread that is still importing it
    else:
        wrapt.register_post_import_hook(_register, _HOST)


def _register(host: ModuleType) -> None:
    masks = getattr(sys.modules.get("transformers.masking_utils"), "AttentionMaskInterface", None)
    if masks and hasattr(host, "AttentionInterface"):  # an old release has neither
        host.AttentionInterface.register(NAME, _attention)
        masks.register(NAME, _mask)


def _implementation() -> Any:
    # Statements, since Dynamo traces this. The order is that of `_stored.load_operators`.
    import primcache.ops
    import primcache.models.hugging_face  # isort: skip

    return primcache.models.hugging_face


def _attention(*positional: Any, **named: Any) -> Any:
    return _implementation().attention(*positional, **named)


def _mask(*positional: Any, **named: Any) -> Any:
    return _implementation().mask(*positional, **named)
