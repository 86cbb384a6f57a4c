"""Marks a weight's storage, unless someone could write to it without clearing the mark.

torch clears a mark whenever it hands out a writable pointer. That leaves the pointers that it did
not hand out, to memory that is not its own, and those that it handed out before we marked.
"""

from __future__ import annotations

import gc
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from primcache.core.front import front
from primcache.models.read_only import StateValue
from primcache.pytorch import compat, storages

_NOT_PLAIN = "its weight is no plain parameter"
_NO_MARKS = "this version of torch does not show writes to its weight"
_SHARED = "another process can write to its weight"
_FOREIGN = "its weight is in memory that torch does not own"
_LENT = "a NumPy array or a DLPack view can write to its weight"
_HELD = "something other than a plain tensor holds its weight's memory"

_ALIASES = Parameter, Tensor, StateValue
"""The classes of the tensors that are looked for on a weight's storage."""


class _Refusal(NamedTuple):
    """Kept on a storage, since finding it out is slow. It holds until a holder lets go."""

    reason: str
    address: int
    holders: int


def watch(tensor: object) -> str | None:
    """Marks a parameter's storage if it is not marked. Gives the reason if that can't be done."""
    if type(tensor) is not Parameter or not front.is_plain(tensor):
        return _NOT_PLAIN
    with storages.lock:
        if not storages.can_mark():
            return _NO_MARKS
        if front.is_marked(tensor):
            return None
        if reason := _standing_refusal(tensor):
            return reason
        if compat.holders(tensor) == 1:
            _judge([tensor], tensor, set())
        else:
            _judge_all_with_aliases(tensor)
        return None if front.is_marked(tensor) else _standing_refusal(tensor) or _LENT


def reconsider(tensor: Tensor) -> None:
    """Forgets why a tensor could not be watched."""
    vars(tensor.untyped_storage()).pop("_primcache_refusal", None)


def _start_of(tensor: Tensor) -> int:
    return compat.address(tensor) - int(tensor.storage_offset()) * tensor.itemsize


def _standing_refusal(tensor: Tensor) -> str | None:
    refusal: _Refusal | None = getattr(tensor.untyped_storage(), "_primcache_refusal", None)
    address, holders = _start_of(tensor), compat.holders(tensor) + compat.references(tensor)
    stands = refusal is not None and refusal.address == address and refusal.holders <= holders
    return refusal.reason if refusal and stands else None


def _judge(aliases: Sequence[Tensor], wanted: Tensor, in_containers: set[int]) -> None:
    """Marks or refuses the storage of these tensors, the first of which is a parameter."""
    parameter = aliases[0]
    storage: Any = parameter.untyped_storage()
    # Counted once: if another thread's holder came and went, a refusal must not outlast it.
    origin, holders = storages.origin_of(storage), compat.holders(parameter)
    if origin == "shared" or (origin == "slice" and not _is_in_private_file(parameter)):
        reason = _SHARED
    elif origin == "foreign":
        reason = _FOREIGN
    elif _is_lent(aliases, wanted, in_containers):
        reason = _LENT
    elif holders > len(aliases) and not any(map(_is_in_a_graph, aliases)):
        reason = _HELD  # such as a slice of the storage, whose writes clear no mark
    else:
        reconsider(parameter)
        front.mark(parameter)
        return
    count = holders + compat.references(parameter)
    storage._primcache_refusal = _Refusal(reason, _start_of(parameter), count)


def _judge_all_with_aliases(wanted: Tensor) -> None:
    """Only the garbage collector can list a storage's tensors, so one search serves all weights."""
    groups: defaultdict[int, list[Tensor]] = defaultdict(list)
    groups[compat.storage_id(wanted)].append(wanted)
    for each in gc.get_referrers(*_ALIASES):
        if type(each) in _ALIASES and each is not wanted and compat.has_storage(each):
            groups[compat.storage_id(each)].append(each)
    open_groups = []
    for aliases in groups.values():
        aliases.sort(key=lambda each: type(each) is not Parameter)
        first = aliases[0]
        is_open = type(first) is Parameter and not front.is_marked(first)
        if is_open and compat.holders(first) > 1 and _is_ordinary(first):
            open_groups.append(aliases)
    suspects = [each for aliases in open_groups for each in aliases if _may_back_an_array(each)]
    ours = {id(suspects), *map(id, groups.values())}
    containers = gc.get_referrers(*suspects) if suspects else []
    theirs = (it for it in containers if id(it) not in ours and not _lists_just(it, suspects))
    in_containers = set(map(id, gc.get_referents(*theirs)))
    for aliases in open_groups:
        _judge(aliases, wanted, in_containers)


def _is_ordinary(tensor: Tensor) -> bool:
    """Unlike ``front.is_plain``, this takes no pointer to a tensor that is none of our business."""
    return tensor.is_cpu and not tensor.is_nested and not compat.has_lost_its_memory(tensor)


def _lists_just(container: object, tensors: Sequence[Tensor]) -> bool:
    """Whether this is the tuple in which `tensors` were passed as arguments."""
    return type(container) is tuple and [*map(id, container)] == [*map(id, tensors)]


def _may_back_an_array(tensor: Tensor) -> bool:
    """``numpy()`` fixes the storage's size for good, and gives the array a tensor of its own."""
    is_fixed = not tensor.untyped_storage().resizable()
    return is_fixed and type(tensor) is Tensor and not compat.references(tensor)


def _is_lent(aliases: Sequence[Tensor], wanted: Tensor, in_containers: set[int]) -> bool:
    """Whether a pointer may be out. An alias as such is harmless: it writes through torch."""
    if gc.get_freeze_count() and compat.holders(aliases[0]) > len(aliases):
        return True  # the collector no longer lists what it has frozen
    views = Counter(id(compat.base_of(each)) for each in aliases)
    if aliases[0] is wanted and compat.references(wanted):
        views[id(wanted)] += compat.count_running_operators()
    return any(
        (compat.references(each) > views[id(each)] and not _is_in_a_graph(each))
        # The collector does not see into arrays, so an array's tensor seems to have no holder.
        or (_may_back_an_array(each) and id(each) not in in_containers)
        for each in aliases
    )


def _is_in_a_graph(tensor: Tensor) -> bool:
    """Whether autograd accounts for references to a tensor, which ``__dlpack__`` then refuses."""
    if not tensor.requires_grad or tensor.is_inference():
        return False
    if compat.base_of(tensor) is not None:
        return compat.why_view_is_frozen(tensor) not in ("NO_GRAD_MODE", "INFERENCE_MODE")
    before = compat.references(tensor)
    with torch.inference_mode(False):
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    # A leaf's node refers to the leaf, and was made just now unless a graph already had it.
    return edge.node is not None and compat.references(tensor) == before


def _is_in_private_file(tensor: Tensor) -> bool:
    """As a checkpoint is: what is written there reaches neither the file nor another process."""
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return False
    at = bisect_right(lines, compat.address(tensor), key=lambda it: int(it.partition(b"-")[0], 16))
    _, permissions, _, _, inode, *_ = lines[at - 1].split()
    return permissions.endswith(b"p") and inode != b"0"
