"""What an operator tells the core: its problem for a signature, and who may solve that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from primcache.core.collector import Steps
from primcache.core.dtypes import DType
from primcache.core.formats import WeightFormat
from primcache.core.layout import Dims, Meta


class Number(NamedTuple):
    """A Python number as an operand. Its value is data, and never part of a key."""

    kind: type


class Packed(NamedTuple):
    """A packed weight as an operand."""

    values: Meta
    finite: bool
    stored: DType
    """The values' own dtype, unless a lower precision was asked for."""
    of_model: bool = False
    """Whether it is a model's, whose layers are not held to the operators' own bounds."""


Operand = Meta | Number | Packed | None


def tensor_meta(operand: Operand) -> Meta | None:
    if isinstance(operand, Packed):
        return operand.values
    return operand if isinstance(operand, Meta) else None


class Problem(Protocol):
    """A valid call in canonical form. Calls that are only worded differently have equal ones."""

    @property
    def result(self) -> Meta:
        """The shape, strides and dtype that eager gives."""

    @property
    def family(self) -> Hashable:
        """What, besides dtypes, attributes and dimension orders, sets a family of shapes apart."""


def stored_dtype(problem: Problem) -> DType:
    """That of its packed weight, if it has one, and otherwise its result's."""
    weight = getattr(problem, "weight", None)
    return weight.stored if isinstance(weight, Packed) else problem.result.dtype


class Stage(NamedTuple):
    """A copy that torch makes of an operand, to hand a kernel a layout or dtype that it takes."""

    copy: Meta
    factor: float = 1.0
    view: Meta | None = None
    """The part of the operand to copy, if not all of it."""
    as_addend: bool = False
    """Whether a boolean mask becomes 0 where it keeps, and minus infinity elsewhere."""


def stage_unless_matching(operand: Meta, wanted: Meta) -> Stage | None:
    return None if operand.matches(wanted) else Stage(wanted)


class Solution(NamedTuple):
    """The steps that solve a problem, and what must happen around them."""

    steps: Steps
    stages: tuple[Stage | None, ...] = ()
    computed: Meta | None = None
    """The layout that the steps write, where torch must then copy it into the result."""
    format: WeightFormat | None = None
    """Of a packed operand; without one, its plain values are read."""
    overwrites: tuple[int, ...] = ()
    """The operands whose memory the steps may take as their destination."""
    is_sizeless: bool = False
    """Whether the steps take sizes and strides with each call.

    The native route then repeats this solution for other sizes without asking. So it must follow
    only from the attributes, the dtypes, the dimensions of size 1, and the order and gaps of
    strides.
    """
    reads_shapes: bool = False
    """Whether sizeless steps go by each tensor's own shape, and not by loops over the result."""
    axis: int = -1
    """The dimension along which sizeless steps reduce, if any."""
    fixed_dims: int = 0
    """How many of each tensor's last dimensions must keep their sizes, for a sizeless solution.

    The tensors need not agree in those. The other dimensions broadcast.
    """
    writes_any_strides: bool = False
    """Whether sizeless steps follow the strides of any destination that their operator can get.

    For one without ``out=``, that is a range of the channels of images that have them last.
    """


class Candidate(NamedTuple):
    """One way to solve an operator's problems."""

    name: str
    """``onednn``, or ``primcache:NAME`` for a kernel of our own."""
    solve: Callable[[Any], Solution]
    """May raise `Unsupported`, which passes the problem on to the next candidate."""


class Saved(NamedTuple):
    """What a backward formula gets from the forward pass."""

    operands: Sequence[Any]
    """None in place of each tensor that no wanted gradient reads."""
    shapes: Sequence[Dims | None]
    attributes: tuple[Any, ...]
    result: Any
    wanted: Sequence[bool]
    traced: bool
    """Whether the call came through ``torch.ops``, as its backward products then must."""


class Gradient(NamedTuple):
    """A differentiable backward formula. Autograd undoes broadcasting and casts afterwards."""

    formula: Callable[[Any, Saved], Sequence[Any]]
    reads: tuple[tuple[int, ...], ...] = ()
    """For the gradient of each operand, the operands that it reads."""
    reads_result: bool = False


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """One row of the operator table. Its callables take the operands, then the attributes."""

    name: str
    family: str
    operands: tuple[str, ...]
    """Names; one that ends in ``?`` may be None."""
    attributes: Mapping[str, str]
    """Names and their types, as ``torch.library`` spells them."""
    reference: Callable[..., Any]
    """torch's own computation."""
    problem: Callable[..., Problem]
    """Takes the thread count first. Raises `Unsupported` for whatever it isn't sure is valid."""
    candidates: Callable[[Problem], Iterable[Candidate]]
    """Its rows of the routing table. The first that doesn't refuse a problem gets it."""
    gradient: Gradient | None
    """None for an operator that only compiled models call, which has no public function."""
    casts_result: bool = True
    """Whether ``out=`` may have another dtype than the result."""
    reads_flags: bool = False
    """Whether torch's process-wide flags have a say in the problem."""
    reads_width: bool = False
    """Whether even a sizeless solution depends on the last size of the first operand."""
    takes_order: bool = False
    """Whether `problem` takes ``order=``, for a result that need not lie as eager's does."""
    overloads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The operands' types in each form under ``torch.ops``, if not one form that takes tensors."""

    @property
    def has_inplace_form(self) -> bool:
        return self.family in ("softmax", "activation", "elementwise")

    def __post_init__(self) -> None:
        tensors = tuple("Tensor?" if name.endswith("?") else "Tensor" for name in self.operands)
        object.__setattr__(self, "overloads", {"default": tensors, **self.overloads})


Call = tuple[Operator, Sequence[Any], tuple[Any, ...]]
"""An operator, its operands and its attributes."""
