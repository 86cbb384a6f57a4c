"""What the source file of one of transformers' models expects of an attention implementation.

This needs neither torch nor the kernels, since it is asked while a model is being built.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

TABLE = "ALL_ATTENTION_FUNCTIONS"


def written_code(function: Any) -> CodeType | None:
    """The code of a function or method, beneath its decorators."""
    return getattr(inspect.unwrap(function), "__code__", None)


def names_sdpa(code: CodeType) -> bool:
    """Whether code that reads the implementation's name has a case for ``"sdpa"``."""
    has_name = any(it == "sdpa" or "sdpa" in _choices(it) for it in code.co_consts)
    return has_name and "_attn_implementation" in code.co_names


@functools.cache
def takes_sdpa(file: str) -> bool:
    """Whether a file's models use the interface, and all declare ``"sdpa"`` right."""
    declared = (getattr(it, "_supports_sdpa", True) for it in _own(file) if isinstance(it, type))
    return TABLE in _namespace(file) and all(declared)


@functools.cache
def takes_sdpas_masks(file: str) -> bool:
    """Whether a mask may be boolean, or None for causal, under a name other than ``"sdpa"``.

    Code with a case for that name expects eager's masks under every other.
    """
    return takes_sdpa(file) and not any(map(names_sdpa, _code_in(file)))


@functools.cache
def lists_its_implementations(file: str) -> bool:
    """Whether a file picks its attention from a list of its own, which no name can be added to."""
    has_table = any(type(it) is dict and "eager" in it for it in _namespace(file).values())
    lists = (it for code in _code_in(file) if names_sdpa(code) for it in code.co_consts)
    return has_table or any("eager" in _choices(it) for it in lists)


def _choices(constant: object) -> tuple[object, ...]:
    return tuple(constant) if isinstance(constant, tuple | frozenset) else ()


def _namespace(file: str) -> Mapping[str, Any]:
    return getattr(sys.modules.get(file), "__dict__", {})


def _own(file: str) -> list[Any]:
    written = (
        it for it in _namespace(file).values() if inspect.isclass(it) or inspect.isfunction(it)
    )
    return [it for it in written if it.__module__ == file]


def _code_in(file: str) -> Iterator[CodeType]:
    for each in _own(file):
        members = vars(each).values() if isinstance(each, type) else [each]
        yield from filter(None, map(written_code, filter(inspect.isroutine, members)))
