"""The tensor that stands in a frozen layer's weight: it has every value, and holds none."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from primcache.core import library, settings
from primcache.core.binding import Binding, Signature
from primcache.core.dtypes import FLOAT32, INT8
from primcache.core.formats import WeightFormat
from primcache.core.layout import Meta
from primcache.core.steps import Matrix
from primcache.ops.products import LINEAR
from primcache.pytorch import compat, huge_pages
from primcache.pytorch.packing import PackedWeight, Precision
from primcache.pytorch.tensors import meta_of

_FORMAT_VERSION = 2

_library = torch.library.Library("primcache", "FRAGMENT")

HANDLE_OPERATORS: set[object] = set()
"""Those that take a frozen weight's handle, and not its values."""


def refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"expected no {action}, since the weight is frozen: call primcache.restore(model) first"
    )


def refuse_gradient() -> NoReturn:
    refuse("gradient (serve under torch.no_grad())")


class Contents:
    """What a frozen weight and all its copies share. It never changes."""

    def __init__(
        self,
        weight: Tensor,
        precision: Precision | None,
        is_transposed: bool,
        int8_bytes: Tensor | None = None,
    ) -> None:
        """`is_transposed` says that the weight is stored inputs by outputs.

        With `int8_bytes`, which are the packed matrix, `weight` only gives its shape and dtype.
        """
        self.is_transposed, self.required_grad = is_transposed, weight.requires_grad
        self.meta = Meta.dense(*meta_of(weight)[::2], meta_of(weight).order)
        values = weight.detach().T if is_transposed else weight.detach()
        self.packed = PackedWeight(lambda: values, meta_of(values), True, precision)
        if int8_bytes is None:
            self.packed._freeze(first_format(self.packed))
        else:
            format = self._int8_format()
            buffer = huge_pages.allocate(format.nbytes).copy_(int8_bytes.view(format.nbytes))
            self.packed._freeze(format, buffer)

    def _int8_format(self) -> WeightFormat:
        columns, inner = self.packed.shape
        return WeightFormat.of_matrix(Matrix(INT8, columns, inner), torch.get_num_threads())

    def stored(self) -> tuple[Any, ...]:
        """The arguments that make these contents again."""
        options = self.packed.precision, self.is_transposed
        if self.packed.precision != "int8":
            return self.parameter(), *options
        # Quantising the rounded values again would not give the same integers.
        form = torch.zeros((), dtype=self.packed.dtype).expand(self.meta.shape).detach()
        matrix = self.packed._buffer(self._int8_format())
        return form.requires_grad_(self.required_grad), *options, matrix

    def values(self) -> Tensor:
        with torch.inference_mode(False):
            values = self.packed.unpack()
            return values.T.detach() if self.is_transposed else values

    def parameter(self) -> torch.nn.Parameter:
        with torch.inference_mode(False):
            return torch.nn.Parameter(self.values(), self.required_grad)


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
    isa = settings.ISAS.index("portable")
    return WeightFormat(
        Meta.dense((operand.values.numel,), FLOAT32), threads, None, narrowed, isa=isa
    )


def contents_of(tensor: object) -> Contents | None:
    """Those of a frozen weight, or of the handle that a compiler passes in its stead."""
    held = tensor.held if type(tensor) is FrozenWeight else tensor
    return getattr(held, "_primcache_contents", None)


class FrozenWeight(Tensor):
    """Read-only. Every operator on it gets its values, which are unpacked for that operator.

    `held` is a handle without memory that leads to the `Contents`. For a view of a frozen weight,
    which must refuse writes too, it has the view's values instead.
    """

    held: Tensor
    is_handle: bool

    __torch_function__ = compat.no_torch_function

    def __new__(cls, held: Tensor, strides: Any, is_handle: bool) -> FrozenWeight:
        weight: FrozenWeight = compat.wrapper_like(cls, held, strides)
        weight.held, weight.is_handle = held, is_handle
        return weight

    def __init__(self, *_: object) -> None:
        pass

    @classmethod
    def of(cls, contents: Contents) -> FrozenWeight:
        """As a parameter."""
        with torch.inference_mode(False):
            # NaN, so that code which mistook the handle for the values could not be silent.
            one = torch.full((), torch.nan, dtype=contents.packed.dtype, device="cpu")
            handle: Any = one.expand(contents.meta.shape).detach()
            handle._primcache_contents = contents
            parameter: Any = torch.nn.Parameter(cls(handle, contents.meta.strides, True), False)
        return parameter  # type: ignore[no-any-return]

    def thawed(self) -> Tensor:
        """The values, in a tensor that must not reach a caller who might write to it."""
        if not self.is_handle:
            return self.held
        return torch.ops.primcache.thaw(self.held, self.stride())  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(type(each) is cls for each in compat.written_by(function, args, kwargs)):
            refuse("write")
        if function in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].held, args[0].stride(), args[0].is_handle)
        takes_handles = function in HANDLE_OPERATORS
        args, kwargs = compat.map_only(
            cls, lambda each: each.held if takes_handles else each.thawed(), (args, kwargs)
        )
        result = function(*args, **kwargs)
        if function.is_view:
            return compat.map_only(Tensor, lambda view: cls(view, view.stride(), False), result)
        return result

    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["held"], self.is_handle

    @staticmethod
    def __tensor_unflatten__(parts: Any, is_handle: bool, _: object, strides: Any) -> FrozenWeight:
        return FrozenWeight(parts["held"], strides, is_handle)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            refuse("write")
        if name == "requires_grad" and value:
            refuse("gradient")
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> FrozenWeight:
        return refuse("gradient") if mode else self

    def numpy(self, *, force: bool = False) -> Any:
        array = self.thawed().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.thawed().tolist()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        contents = contents_of(self)
        return self.of(contents) if contents else self.held.clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        contents = contents_of(self)
        if contents is None:
            return self.held.clone().__reduce_ex__(protocol)
        return _unpickle, (_FORMAT_VERSION, *contents.stored())


def _unpickle(version: int, values: Tensor, *options: Any) -> Tensor:
    """Stored pickles name this function: it must keep its name, module and arguments."""
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"expected a frozen weight of format {_FORMAT_VERSION}, got format {version}: "
            "upgrade primcache to read it"
        )
    # This may be the first use of primcache. Only an int8 matrix needs no oneDNN.
    if library.loaded() is None and options[0] != "int8":
        return values
    return FrozenWeight.of(Contents(values, *options))


def _thaw(handle: Tensor, strides: list[int]) -> Tensor:
    contents = contents_of(handle)
    if contents is None:
        refuse("export")
    return contents.values()


_library.define("thaw(Tensor handle, SymInt[] strides) -> Tensor")
_library.impl("thaw", _thaw, "CPU")
torch.library.register_fake(
    "primcache::thaw",
    lambda handle, strides: handle.new_empty_strided(handle.shape, strides),
    lib=_library,
)
