"""Tensors that refuse every write, since it could not reach the frozen weight that they show."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from torch import Tensor

from primcache.pytorch import compat


def refuse(action: str) -> NoReturn:
    raise RuntimeError(
        f"expected no {action}, since the weight is frozen: call primcache.restore(model) first"
    )


class ReadOnly(Tensor):
    """Every operator gets `thawed` in its stead, and a view of it is read-only too.

    The methods here are those that reach a tensor's memory without an operator.
    """

    held: Tensor

    __torch_function__ = compat.no_torch_function

    def __init__(self, *_: object) -> None:
        pass

    def thawed(self) -> Tensor:
        """The values, in a tensor that must not reach a caller who might write to it."""
        return self.held

    def operand_for(self, function: object) -> Tensor:
        return self.thawed()

    def view_of(self, function: object, args: Any, kwargs: Any) -> Any:
        """The result of an operator that gives views of this tensor."""
        return compat.map_only(Tensor, self.wrap, _computed(function, args, kwargs))

    def wrap(self, view: Tensor) -> ReadOnly:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, ReadOnly) for each in compat.written_by(function, args, kwargs)):
            refuse("write")
        if not (function.is_view and isinstance(args[0], ReadOnly)):
            return _computed(function, args, kwargs)
        # torch gives a view the version counter of its base, which an inference tensor can't take.
        with compat.as_inference_tensors(args[0].is_inference()):
            return args[0].view_of(function, args, kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data":
            refuse("write")
        if name == compat.PARAMETER_FLAG:
            self.become_a_parameter()
        else:
            super().__setattr__(name, value)

    def become_a_parameter(self) -> None:
        """As in ``load_state_dict(assign=True)``. Its new owner gets an ordinary one."""
        with torch.inference_mode(False):
            parameter = torch.nn.Parameter(self.held.detach().clone(), self.requires_grad)
        vars(self).clear()
        compat.exchange(self, parameter)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.thawed().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.thawed().tolist()

    def __format__(self, format_spec: str) -> str:
        return format(self.thawed(), format_spec) if format_spec else str(self)

    def __dlpack__(self, **options: Any) -> Any:
        """Of a copy, since DLPack's consumers need not heed that memory is read-only."""
        if options.get("copy") is False:
            refuse("writable view")
        return self.thawed().clone().__dlpack__(**options)

    def as_subclass(self, cls: type) -> NoReturn:
        refuse("writable view")

    def apply_(self, *_: object) -> NoReturn:
        refuse("write")

    map_ = map2_ = apply_  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.held.clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.held.clone().__reduce_ex__(protocol)


def _computed(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = compat.map_only(ReadOnly, lambda it: it.operand_for(function), (args, kwargs))
    return function(*args, **kwargs)


class StateValue(ReadOnly):
    """A value in a frozen model's ``state_dict``. It has memory, which whoever saves it needs."""

    def __new__(cls, held: Tensor) -> StateValue:
        with compat.as_inference_tensors(held.is_inference()):
            value: StateValue = compat.subclass_over(cls, held)
        value.held = held
        return value

    def wrap(self, view: Tensor) -> StateValue:
        return StateValue(view)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.held)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        """Tied values stay tied, here and in a pickle."""
        return copy.deepcopy(self.held, memo)

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.held.__reduce_ex__(protocol)
