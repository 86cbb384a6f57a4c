"""The tensor that stands in a frozen layer's weight: it has every value, and holds none."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from primcache.core import library
from primcache.core.binding import Binding, Signature
from primcache.core.dtypes import FLOAT32, FLOATS
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.models.read_only import ReadOnly, StateValue, refuse
from primcache.ops.products import LINEAR
from primcache.pytorch import compat, huge_pages
from primcache.pytorch.packing import PackedWeight, Precision, unpack_rows
from primcache.pytorch.tensors import dtype_of, meta_of

_FORMAT_VERSION = 2

_library = torch.library.Library("primcache", "FRAGMENT")

HANDLE_OPERATORS: set[object] = set()
"""Those that take a frozen weight's handle, and not its values."""


def refuse_gradient() -> NoReturn:
    refuse("gradient (serve under torch.no_grad())")


class Contents:
    """What a frozen weight and all its copies share. It never changes."""

    def __init__(
        self,
        weight: Tensor,
        precision: Precision | None,
        is_transposed: bool,
        panels: Tensor | None = None,
    ) -> None:
        """`is_transposed` says that the weight is stored inputs by outputs.

        With `panels`, which are the packed matrix, `weight` only gives its layout and dtype.
        """
        self.is_transposed, self.required_grad = is_transposed, weight.requires_grad
        self.meta = Meta.dense(*meta_of(weight)[::2], meta_of(weight).order)
        if panels is None:
            values = weight.detach().T if is_transposed else weight.detach()
            self.packed = PackedWeight(lambda: values, meta_of(values), True, precision)
            self.packed._freeze(first_format(self.packed))
        else:
            shape, strides, dtype = self.meta
            meta = Meta(shape[::-1], strides[::-1], dtype) if is_transposed else self.meta
            self.packed = PackedWeight._of_panels(panels, meta, precision)

    @property
    def is_rounded(self) -> bool:
        """Whether the values that it was made from are lost."""
        return self.packed.precision not in (None, dtype_of(self.packed.dtype).name)

    def stored(self, requires_grad: bool) -> tuple[Any, ...]:
        """The arguments that make these contents again."""
        options = self.packed.precision, self.is_transposed
        if self.packed.precision != "int8":
            with torch.inference_mode(False):
                return torch.nn.Parameter(self.values(), requires_grad), *options
        form = torch.zeros((), dtype=self.packed.dtype).expand(self.meta.shape).detach()
        return form.requires_grad_(requires_grad), *options, self._integers()

    def _integers(self) -> Tensor | None:
        """Quantising the rounded values again would not give the same ones."""
        return self.packed._in_panels() if self.packed.precision == "int8" else None

    def converted(self, values: Tensor) -> Contents:
        """`values` are its own, in another dtype or memory format."""
        return Contents(values, self.packed.precision, self.is_transposed, self._integers())

    def values(self) -> Tensor:
        with torch.inference_mode(False):
            values = self.packed.unpack()
            return values.T.detach() if self.is_transposed else values

    @cached_property
    def _panels(self) -> Tensor:
        """Kept, since a product that oneDNN computes lets go of them."""
        return self.packed._in_panels()

    def rows(self, indices: Tensor) -> Tensor:
        """What an embedding reads."""
        is_table = len(self.meta.shape) == 2 and not self.is_transposed
        if is_table and indices.dtype in (torch.int32, torch.int64):
            return unpack_rows(self.packed, self._panels, indices)
        return torch.embedding(self.values(), indices)


def first_format(packed: PackedWeight) -> WeightFormat:
    """A matrix gets its product's. A filter's depends on its inputs, and follows at first use."""
    operand, threads = packed._operand, torch.get_num_threads()
    shape, _, dtype = operand.values
    if len(shape) == 2:
        operands = Meta.dense((2, shape[1]), dtype), operand, None, None
        binding = Binding(Signature(LINEAR, operands, (None,), threads))
        if not binding.refusal and binding.solution.format:
            return binding.solution.format
    narrowed = None if operand.stored == FLOAT32 else operand.stored
    return WeightFormat(Meta.dense((operand.values.numel,), FLOAT32), threads, None, narrowed)


def contents_of(tensor: object) -> Contents | None:
    """Those of a frozen weight, or of the handle that a compiler passes in its stead."""
    held = tensor.held if type(tensor) is FrozenWeight else tensor
    return getattr(held, "_primcache_contents", None)


class FrozenWeight(ReadOnly):
    """Read-only. Every operator on it gets its values, which are unpacked for that operator.

    `held` is a handle without memory that leads to the `Contents`. For a view of a frozen weight,
    which must refuse writes too, it has the view's values instead.
    """

    is_handle: bool
    trains = False
    """What ``requires_grad`` will be once it is thawed. Freezing turns the flag itself off."""
    emptied: Tensor | None = None
    """What torch had of the parameter before, such as its hooks, without the values."""

    def __new__(cls, held: Tensor, strides: Any, is_handle: bool) -> FrozenWeight:
        weight: FrozenWeight = compat.wrapper_like(cls, held, strides)
        weight.held, weight.is_handle = held, is_handle
        return weight

    @classmethod
    def of(cls, contents: Contents) -> FrozenWeight:
        """As a parameter."""
        with torch.inference_mode(False):
            # NaN, so that code which mistook the handle for the values could not be silent.
            one = torch.full((), torch.nan, dtype=contents.packed.dtype, device="cpu")
            handle: Any = one.expand(contents.meta.shape).detach()
            handle._primcache_contents = contents
            parameter: Any = torch.nn.Parameter(cls(handle, contents.meta.strides, True), False)
        parameter.trains = contents.required_grad
        return parameter  # type: ignore[no-any-return]

    @classmethod
    def take_over(cls, parameter: Any, contents: Contents) -> None:
        """Makes this very object a frozen weight, since an optimiser or the user may hold it."""
        other: Any = cls.of(contents)
        vars(parameter).update(vars(other))
        vars(other).clear()
        compat.exchange(parameter, other)
        if not other.is_inference():
            with torch.inference_mode(False):
                other.grad, other.data = None, other.new_empty(0)
            parameter.emptied = other

    def thaw(self, values: Tensor) -> None:
        """Makes this very object an ordinary parameter again."""
        trains = self.trains and (values.is_floating_point() or values.is_complex())
        plain = self.emptied
        with torch.inference_mode(False):
            values = values.clone() if values.is_inference() else values.detach()
            if plain is not None and values.is_cpu and values.is_floating_point():
                plain.requires_grad_(trains).data = values
            else:
                plain = torch.nn.Parameter(values, trains)
        compat.exchange(self, plain)
        for name in ("held", "is_handle", "trains", "emptied", compat.PARAMETER_FLAG):
            vars(self).pop(name, None)

    def _has_values(self, other: Tensor) -> bool:
        if other.shape != self.shape or other.layout != torch.strided or other.is_meta:
            return False
        own = self.thawed().to(other)
        return bool(((own == other) | (own.isnan() & other.isnan())).all())

    @torch.no_grad()
    def convert(self, values: Tensor) -> None:
        """Takes what a cast or a move has made of it. It stays frozen if kernels can use that."""
        contents = contents_of(self)
        assert contents is not None
        if contents_of(values) is contents:
            return
        values = values.thawed() if isinstance(values, ReadOnly) else values
        if not (values.is_cpu and dtype_of(values.dtype) in FLOATS and self._has_values(values)):
            self.thaw(values)
        elif meta_of(values) != contents.meta:
            other = self.of(contents.converted(values)).requires_grad_(self.requires_grad)
            compat.exchange(self, other)
            self.held = other.held

    def thawed(self) -> Tensor:
        if not self.is_handle:
            return self.held
        return torch.ops.primcache.thaw(self.held, self.stride())  # type: ignore[no-any-return]

    def operand_for(self, function: object) -> Tensor:
        return self.held if function in HANDLE_OPERATORS else self.thawed()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.embedding.default and getattr(args[0], "is_handle", False):
            return torch.ops.primcache.rows(args[0].held, args[1])
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if function is torch.ops.aten.empty_like.default and result.is_floating_point():
            # Reused memory may hold its values, and `convert` would take ``to_empty`` for a cast.
            result.fill_(torch.nan)
        return result

    def view_of(self, function: object, args: Any, kwargs: Any) -> Any:
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return FrozenWeight(self.held, self.stride(), self.is_handle)
        return super().view_of(function, args, kwargs)

    def wrap(self, view: Tensor) -> FrozenWeight:
        return FrozenWeight(view, view.stride(), False)

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["held"], self.is_handle

    @staticmethod
    def __tensor_unflatten__(parts: Any, is_handle: bool, _: object, strides: Any) -> FrozenWeight:
        return FrozenWeight(parts["held"], strides, is_handle)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """With memory, since ``other.data = weight.data`` takes that and asks no one."""
        contents = None if torch.compiler.is_compiling() else contents_of(self)
        return StateValue(contents.values()) if contents else self.detach()

    def __setattr__(self, name: str, value: Any) -> None:
        # ``weight.data = weight.data.to(dtype)`` is how libraries cast one parameter.
        if name == "data" and self.is_handle and self._has_values(value):
            self.convert(value)
            return
        # And this is how transformers resizes a vocabulary.
        if name == "data" and self.is_handle and _is_resized(self, value):
            self.thaw(value.thawed().clone() if isinstance(value, ReadOnly) else value)
            return
        super().__setattr__(name, value)
        if name == "requires_grad":
            self.trains = value

    def become_a_parameter(self) -> None:
        if self.is_handle:
            vars(self)[compat.PARAMETER_FLAG] = True
        else:
            super().become_a_parameter()

    def requires_grad_(self, requires_grad: bool = True) -> FrozenWeight:
        """Only a call that needs the gradient is refused: peft sets this to switch adapters."""
        self.requires_grad = requires_grad
        return self

    def share_memory_(self) -> FrozenWeight:
        """Values that never change are the same in every process, so there is nothing to do."""
        return self

    def is_shared(self) -> bool:
        return True

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        contents = contents_of(self)
        if contents is None:
            return super().__deepcopy__(memo)
        twin = self.of(contents).requires_grad_(self.requires_grad)
        twin.trains = self.trains
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        contents = contents_of(self)
        if contents is None:
            return super().__reduce_ex__(protocol)
        return _unpickle, (_FORMAT_VERSION, *contents.stored(self.trains))


def _is_resized(table: Tensor, other: Tensor) -> bool:
    return table.dim() == 2 and table.shape[1:] == other.shape[1:] and len(table) != len(other)


def _unpickle(
    version: int,
    values: Tensor,
    precision: Precision | None,
    is_transposed: bool,
    integers: Tensor | None = None,
) -> Tensor:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"expected a frozen weight of format {_FORMAT_VERSION}, got format {version}: "
            "upgrade primcache to read it"
        )
    # This may be the first use of primcache. Only an int8 matrix needs no oneDNN.
    if library.loaded() is None and precision != "int8":
        return values
    if integers is not None:
        integers = huge_pages.allocate(integers.numel()).copy_(integers)
    return FrozenWeight.of(Contents(values, precision, is_transposed, integers))


def _contents_behind(handle: Tensor) -> Contents:
    return contents_of(handle) or refuse("export")


_library.define("thaw(Tensor handle, SymInt[] strides) -> Tensor")
_library.impl("thaw", lambda handle, _: _contents_behind(handle).values(), "CPU")
torch.library.register_fake(
    "primcache::thaw",
    lambda handle, strides: handle.new_empty_strided(handle.shape, strides),
    lib=_library,
)
_library.define("rows(Tensor handle, Tensor indices) -> Tensor")
_library.impl("rows", lambda handle, indices: _contents_behind(handle).rows(indices), "CPU")
torch.library.register_fake(
    "primcache::rows",
    lambda handle, indices: handle.new_empty((*indices.shape, *handle.shape[1:])),
    lib=_library,
)
