"""The native front: the one route of a known signature, in ``native/python/``.

It reads tensors' metadata, finds the signature, judges aliasing, counts and runs. For all else it
calls the hooks that `connect` gave it. Its functions take positional arguments only.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NewType, Protocol

from primcache.core import native
from primcache.core.binding import Binding
from primcache.core.layout import Dims, Meta
from primcache.core.operator import Packed
from primcache.core.program import Program
from primcache.core.steps import RESULT

MOST_LOOPS = 8
"""The highest rank that a sizeless solution may have."""

Known = NewType("Known", object)
"""The native half of a binding."""
Loaded = NewType("Loaded", object)
"""The native copy of a program."""
Stamp = NewType("Stamp", object)
"""What some tensors were at one moment. It holds none of them."""


class _Loops(NamedTuple):
    plan: native.Plan
    order: Dims
    axis: int
    metas: Sequence[Meta | None]
    """As the steps see them: the operands by slot, a new result, and any destination."""
    reads_shapes: bool
    is_resizable: bool
    fixed_dims: int
    writes_any_strides: bool


class _Facts(NamedTuple):
    flags: Callable[[], object] | None
    """The binding holds for as long as this gives what it gives now."""
    result_form: object = None
    """The allocator's arguments for a new result; None for a refused call."""
    key: bytes = b""
    family: bytes = b""
    has_inplace_form: bool = False
    overwrites: Sequence[int] = ()
    prepares: bool = False
    """Whether an operand is staged or packed."""
    stages: bool = False
    format: object = None
    """Of its packed operand."""
    converts: bool = False
    """Whether torch must copy what the steps write into the result."""
    fits_destination: bool = False
    loops: _Loops | None = None


class _Module(Protocol):
    def connect(self, probes: object, hooks: object, /) -> None:
        """Must come before any call."""

    def call(self, op: object, operands: Any, attributes: Any, out: Any, inplace: bool, /) -> Any:
        """Runs an operator on tuples of operands and attributes."""

    def call_unwatched(
        self, op: object, operands: Any, attributes: Any, out: Any, inplace: bool, /
    ) -> Any:
        """`call`, with no regard to tracers, modes and the profiler."""

    def is_plain(self, tensor: object, /) -> bool:
        """Whether a tensor's pointer and strides lead to its values."""

    def locate_marks(self, fields: Sequence[int], /) -> None:
        """Takes the fields of ``native/python/marks.hpp``. With none, nothing can be marked."""

    def mark(self, tensor: object, /) -> None:
        """Marks a tensor's storage, until torch next hands out a writable pointer to it."""

    def is_marked(self, tensor: object, /) -> bool: ...

    def take_stamp(self, parameters: Sequence[Any], statistics: Sequence[Any], /) -> Stamp | None:
        """None unless all are plain, and each parameter is None or a Parameter that is marked.

        It has each tensor's dtype, sizes and strides; a parameter's identity, address, mark,
        version and number of holders; and every element of a statistic.
        """

    def matches_stamp(
        self, stamp: Stamp | None, parameters: Sequence[Any], statistics: Sequence[Any], /
    ) -> bool:
        """Whether all that the stamp has is still so, and no mark has been cleared in between."""

    def know(self, binding: Binding, facts: _Facts, /) -> tuple[Known, bytes]:
        """Also gives the key, with any sizes mixed in."""

    def forget_signatures(self) -> None: ...

    def run_alone(self, plan: native.Plan, source: int, result: int, /) -> None:
        """Runs a plan of one operand on two addresses, outside the cache and its counts."""

    def load_program(self, program: Program, /) -> Loaded: ...

    def run_program(
        self, program: Loaded, inputs: tuple[Any, ...], flags: object, /
    ) -> tuple[Any, ...] | None:
        """The outputs. `flags` are those of torch's that any problem may depend on.

        None, with nothing run or counted, if anything watches, an input is not plain, or the
        inputs don't fit together.
        """

    def set_settings(self, bits: int, capacity: int, /) -> None: ...

    def lodge(self, key: bytes, family: bytes, plan: native.Plan, is_spare: bool, /) -> bool:
        """Notes a plan that the cache holds. Says whether the LRU has had its key before."""

    def evict(self, key: bytes, /) -> None: ...

    def clear(self) -> None:
        """Forgets the plans that were lodged, and the history of shapes."""

    def take_marks(self) -> list[bytes]:
        """The keys whose plans were used since the last time, least recent first."""

    def list_cached(self) -> list[tuple[bytes, int]]:
        """The key and the hits of each plan in the LRU, least recent first."""

    def counts(self) -> Dims:
        """Of each of `cache.OUTCOMES`."""


def _load() -> Any:
    # One file holds this module and cffi's, so that both see the same plans.
    spec = importlib.util.spec_from_file_location("primcache._front", native.EXTENSION_PATH)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


front: _Module = _load()


def know(
    binding: Binding,
    out: Meta | None,
    form_of: Callable[[Meta], object],
    flags: Callable[[], object] | None,
) -> Known:
    """Readies a binding for the native route. `out` is a destination that has passed its checks."""
    if binding.refusal:
        return front.know(binding, _Facts(flags))[0]
    signature, solution, result = binding.signature, binding.solution, binding.problem.result
    fits = out is not None and not solution.computed
    if out is not None and fits:
        strides = result.strides if solution.writes_any_strides else out.strides
        fits = result.matches(out._replace(strides=strides))
    prepares = any(solution.stages) or Packed in map(type, signature.operands)

    loops = None
    if solution.is_sizeless:
        metas = [each if isinstance(each, Meta) else None for each in signature.operands]
        metas += [None] * (RESULT.slot - len(metas))
        for slot, stage in enumerate(solution.stages):
            metas[slot] = stage.copy if stage else metas[slot]
        written = solution.computed or result
        order = written.order if len(written.shape) <= MOST_LOOPS else ()
        is_dense = written is result and len(order) == len(result.shape)
        is_dense = is_dense and result == Meta.dense(result.shape, result.dtype, order)
        is_resizable = is_dense and not any(solution.stages) and (out is None or fits)
        plan = binding.sizeless_plan = native.Plan(solution.steps)
        metas += written, out
        loops = _Loops(
            plan,
            order,
            solution.axis,
            metas,
            solution.reads_shapes,
            is_resizable,
            solution.fixed_dims,
            solution.writes_any_strides,
        )

    facts = _Facts(
        flags,
        form_of(solution.computed or result),
        binding.key,
        binding.family,
        signature.op.has_inplace_form,
        solution.overwrites,
        prepares,
        any(solution.stages),
        solution.format,
        solution.computed is not None,
        fits,
        loops,
    )
    known, binding.key = front.know(binding, facts)
    return known
