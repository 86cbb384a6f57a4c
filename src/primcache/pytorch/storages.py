"""Whether storages can be marked, and whose memory a storage is.

``native/python/marks.hpp`` says what a mark is. The fields that it needs are found by experiment,
and `can_mark` then tries marks out, so a torch that has changed is noticed and not trusted.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from primcache.core.front import front
from primcache.pytorch import compat
from primcache.pytorch.compat import holders, impl_address, references

_WORD = ctypes.sizeof(ctypes.c_size_t)

Origin = Literal["torch", "slice", "shared", "foreign"]

_library = torch.library.Library("aten", "IMPL")

lock = threading.RLock()
"""Held for `can_mark` and for marking, which must not meet a lazy clone half way."""


class _Deleters(NamedTuple):
    """The function that frees a storage's memory tells where that came from."""

    offset: int
    origins: dict[int, Origin]


def _sample() -> Tensor:
    return compat.allocate((4,), (1,), torch.float32).zero_()


def _bytes_at(address: int) -> bytes:
    """Of a C++ object, whose size only the allocator knows."""
    usable_size = ctypes.CDLL(None).malloc_usable_size
    usable_size.argtypes, usable_size.restype = [ctypes.c_void_p], ctypes.c_size_t
    size = usable_size(address)
    return ctypes.string_at(address, size - size % _WORD)


def _offset_of(word: int | None, data: bytes) -> int:
    """The first: padding further on may hold anything."""
    words: list[int | None] = [*memoryview(data).cast("P")]
    return words.index(word) * _WORD


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _offset_of_count(address: int, increment: Callable[[], object]) -> int:
    """Of the 32-bit number in a C++ object that is higher while `increment`'s result is held."""
    before = memoryview(_bytes_at(address)).cast("I")
    held = increment()
    after = memoryview(_bytes_at(address)).cast("I")
    del held
    return 4 * min(at for at, count in enumerate(before) if after[at] == count + 1)


def _locate_version(tensor: Tensor, start: int) -> tuple[int, int]:
    """A tensor shares its version counter with ``detach()``, and not with ``.data``."""
    tensors = tensor, tensor.detach(), tensor.data
    own, same, other = (memoryview(_bytes_at(impl_address(it))).cast("P") for it in tensors)
    words = enumerate(zip(own, same, other, strict=False))
    at = min(at for at, (a, b, c) in words if at * _WORD > start and a and a == b != c)
    increment = functools.partial(torch.autograd.graph.increment_version, tensor)
    return at * _WORD, _offset_of_count(own[at], increment)


def _locate_fields() -> _Deleters:
    """Sees what a lazy clone changes in a storage. Raises `ValueError` if that is unfamiliar."""
    tensor = _sample()
    storage = tensor.untyped_storage()
    if _word_at(id(tensor) + object.__basicsize__) != impl_address(tensor):
        raise ValueError("a tensor's Python object has another layout")
    place = _offset_of(impl_address(storage), _bytes_at(impl_address(tensor)))
    part = storage[:1]
    plain = _bytes_at(impl_address(storage))
    compat.lazy_clone(tensor)
    lazy = _bytes_at(impl_address(storage))
    materializer, deleter = (_offset_of(it, lazy) for it in compat.copy_on_write_functions())
    is_checked = max(at for at in range(materializer) if (plain[at], lazy[at]) == (0, 1))
    copy_on_write = _word_at(impl_address(storage) + materializer)
    use_count = _offset_of_count(impl_address(storage), tensor.detach)
    version = _locate_version(tensor, place)
    front.locate_marks((use_count, place, *version, materializer, is_checked, copy_on_write))
    owned = _sample().untyped_storage()
    examples: dict[Any, Origin] = {part: "slice", storage: "torch", owned: "torch"}
    origins = {_word_at(impl_address(it) + deleter): origin for it, origin in examples.items()}
    return _Deleters(deleter, origins)


_WRITES: tuple[Callable[[Tensor], object], ...] = (
    lambda tensor: tensor.data.add_(1),
    lambda tensor: torch.neg(_sample(), out=tensor[:]),
    lambda tensor: tensor.untyped_storage().fill_(0),  # type: ignore[attr-defined]
    lambda tensor: tensor.__dlpack__(),
    Tensor.data_ptr,
)


def _marks_behave() -> bool:
    tensor = _sample()
    for write in _WRITES:
        front.mark(tensor)
        tensor.clone()
        if not (front.is_plain(tensor) and front.is_marked(tensor)):
            return False
        write(tensor)
        if front.is_marked(tensor):
            return False
    alone, alias = holders(tensor), tensor.detach()
    lent = alias.__dlpack__()
    counts = alone, holders(tensor), references(tensor), references(alias)
    del lent
    return counts == (1, 2, 0, 1)


def _stamps_behave() -> bool:
    weight = torch.nn.Parameter(_sample().view(2, 2).detach(), False)
    aliases = [weight.data]
    changes: tuple[Callable[[], object], ...] = (
        aliases.clear,
        lambda: torch.autograd.graph.increment_version(weight),
        lambda: setattr(weight, "data", weight.data.T),
    )
    for change in changes:
        front.mark(weight)
        stamp = front.take_stamp([weight], ())
        held = stamp is not None and front.matches_stamp(stamp, [weight], ())
        change()
        if not held or front.matches_stamp(stamp, [weight], ()):
            return False
    return True


def _make_way_for_lazy_clones() -> None:
    """A storage has one materializer, so ours must go before torch sets its own."""
    clone = torch.library.get_kernel(f"aten::{compat.LAZY_CLONE}", "CPU")

    def unmark_and_clone(keys: Any, tensor: Tensor) -> Any:
        with lock:
            if not compat.is_copy_on_write(tensor):
                tensor.untyped_storage().data_ptr()
            return clone.call_boxed(keys, tensor)

    _library.impl(compat.LAZY_CLONE, unmark_and_clone, "CPU", with_keyset=True)


@functools.cache
def _deleters() -> _Deleters | None:
    try:
        with compat.without_modes(), torch.inference_mode(False):
            deleters = _locate_fields()
            if _marks_behave() and _stamps_behave():
                _make_way_for_lazy_clones()
                return deleters
    except (AttributeError, RuntimeError, TypeError, ValueError):
        pass
    front.locate_marks(())
    return None


def can_mark() -> bool:
    """Whether this torch clears a mark on each write and keeps it on a read. Tested once.

    The other functions need this to be true.
    """
    return _deleters() is not None


def origin_of(storage: torch.UntypedStorage) -> Origin:
    """Whose memory it is. safetensors and ``torch.load(mmap=True)`` slice a mapped file."""
    deleters = _deleters()
    assert deleters is not None
    if storage.is_shared():
        return "shared"
    return deleters.origins.get(_word_at(impl_address(storage) + deleters.offset), "foreign")


def _replace_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_replace_lock)
