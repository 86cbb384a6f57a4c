"""The entrance for every call, and what Python does for the native route when that asks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from primcache.core import aliasing, native, settings
from primcache.core.binding import Binding, Signature
from primcache.core.cache import plans
from primcache.core.dtypes import FLOATS
from primcache.core.errors import Unsupported
from primcache.core.front import Known, front, know
from primcache.core.layout import Meta
from primcache.core.operator import Operator, tensor_meta
from primcache.observe import listeners
from primcache.pytorch import arrays, autograd, compat, destination, program_steps, staging
from primcache.pytorch import control as control  # applies the settings, and prepares for forks
from primcache.pytorch.fallback import fall_back
from primcache.pytorch.packing import PackedWeight, operand_of, values_of
from primcache.pytorch.repair import repair
from primcache.pytorch.tensors import form_of, meta_of, torch_dtype
from primcache.pytorch.tracing import trace

Values = tuple[Any, ...]


def call(
    op: Operator,
    operands: Values,
    attributes: Values = (),
    out: Any = None,
    inplace: bool = False,
) -> Any:
    """Runs an operator. `inplace` says that `out` is the first operand, as in ``add_``."""
    return (trace if is_dynamo_compiling() else route)(op, operands, attributes, out, inplace)


route: Callable[[Operator, Values, Values, Any, bool], Any] = front.call
"""`call`, for a caller that knows that Dynamo is not tracing it."""


def _make_known(binding: Binding, out: Meta | None = None) -> Known:
    plans.note_signature()
    op, operands, *_ = binding.signature
    # Without a floating-point tensor, a result may have the default dtype.
    has_float = any(meta.dtype in FLOATS for meta in filter(None, map(tensor_meta, operands)))
    reads_flags = op.reads_flags or not has_float
    return know(binding, out, form_of, compat.flags if reads_flags else None)


def _learn(
    op: Operator,
    operands: Values,
    attributes: Values,
    out: Tensor | None,
    inplace: bool,
    threads: int,
    keeps_to_onednn: bool,
) -> Known:
    """The route of a new signature. Addresses are judged later, on every call."""
    described, attributes = tuple(map(operand_of, operands)), arrays.plain(attributes)
    binding = Binding(Signature(op, described, attributes, threads, keeps_to_onednn))
    if out is None or binding.refusal:
        return _make_known(binding)
    result = binding.problem.result
    destination.check_writable(op, out)
    destination.check_form(op, out, result.shape, torch_dtype(result.dtype), inplace)
    destination.check_addresses(op, out)
    return _make_known(binding, meta_of(out))


def _learn_step(*step: Any) -> Known:
    return _make_known(program_steps.bind(*step))


def _resize(original: Binding, operands: Values, key: bytes) -> Binding:
    return original.resized(tuple(map(operand_of, operands)), key)


def _fall_back(binding: Binding, operands: Values, out: Tensor | None, inplace: bool) -> Tensor:
    assert binding.refusal is not None
    op, _, attributes, *_ = binding.signature
    return fall_back(op, operands, attributes, out, inplace, binding.refusal, binding.signature)


def _differentiate(binding: Binding, operands: Values, out: Tensor | None, inplace: bool) -> Tensor:
    op, _, attributes, *_ = binding.signature
    # The formulas are for real numbers, and functorch takes no function that has a context.
    is_complex = any(isinstance(value, Tensor) and value.is_complex() for value in operands)
    has_formula = op.gradient and not is_complex and not compat.is_transforming()
    if not has_formula or (binding.refusal and out is None):
        refusal = binding.refusal or ("autograd", "")
        return fall_back(op, operands, attributes, out, inplace, refusal)
    arguments = op, operands, attributes, out, inplace
    return autograd.record(*arguments, lambda: front.call_unwatched(*arguments))


def _watched(
    op: Operator, operands: Values, attributes: Values, out: Tensor | None, inplace: bool
) -> Tensor:
    """A call that a tracer, a mode or the profiler must see."""
    operands, attributes = arrays.plain((operands, attributes))
    arguments = op, operands, attributes, out, inplace
    if torch.compiler.is_exporting():
        return trace(*arguments)
    if arrays.has_foreign((*operands, out)):
        return _on_tensors(route, *arguments)
    tensors = _tensors(operands, out)
    # A default device concerns only factories, and a subclass must still get its say.
    if compat.has_only_a_default_device() and all(map(_is_of_torchs_class, tensors)):
        with compat.without_function_modes():
            return call(*arguments)  # type: ignore[no-any-return]
    is_traced = compat.is_jit_tracing() or compat.count_dispatch_modes()
    # A tracer would record the span as part of the program.
    has_span = compat.is_profiling() and not is_traced
    with record_function(f"primcache::{op.name}") if has_span else nullcontext():
        if is_traced or compat.has_function_mode() or compat.is_in_forward_ad():
            return fall_back(*arguments, _obstacle(tensors))
        return front.call_unwatched(*arguments)  # type: ignore[no-any-return]


def _unusual(
    op: Operator, operands: Values, attributes: Values, out: Tensor | None, inplace: bool
) -> Tensor:
    """A call whose pointers don't mean what they seem to, or with an operand of another kind."""
    given, (operands, attributes) = operands, arrays.plain((operands, attributes))
    if arrays.has_foreign((*operands, out)):
        return _on_tensors(front.call_unwatched, op, operands, attributes, out, inplace)
    if list(map(type, given)) != list(map(type, operands)):
        return front.call_unwatched(op, operands, attributes, out, inplace)  # type: ignore[no-any-return]
    tensors = _tensors(operands, out)
    obstacle = _obstacle(tensors)
    if obstacle[0] == "unimplemented":
        # Most of torch's own kernels crash on a tensor whose storage was resized to nothing.
        for tensor in filter(compat.has_lost_its_memory, tensors):
            raise RuntimeError(
                f"{op.name}: expected memory for a tensor of shape {tuple(tensor.shape)}, "
                "got a storage of 0 bytes"
            )
    return fall_back(op, operands, attributes, out, inplace, obstacle)


def _on_tensors(
    run: Callable[..., Tensor],
    op: Operator,
    operands: Values,
    attributes: Values,
    out: object,
    inplace: bool,
) -> Tensor:
    def function(tensors: Values, written: Tensor | None) -> Tensor:
        if written is not None and written is not out and not written.numel():
            # torch would resize an empty destination, and an array can't follow.
            with torch.no_grad():
                result = op.reference(*map(values_of, tensors), *attributes)
            destination.check_form(op, written, result.shape, result.dtype, inplace=True)
        return run(op, tensors, attributes, written, inplace)

    return arrays.call_on_tensors(op.name, function, operands, out)  # type: ignore[no-any-return]


def _tensors(operands: Values, out: Tensor | None) -> list[Tensor]:
    return [value for value in (*operands, out) if isinstance(value, Tensor)]


def _is_of_torchs_class(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter)


def _obstacle(tensors: Sequence[Tensor]) -> tuple[str, str]:
    if compat.is_jit_tracing():
        return "tracing", "torch.jit.trace is active"
    if compat.count_dispatch_modes():
        return "tracing", "a dispatch mode is active"
    for tensor in tensors:
        if not _is_of_torchs_class(tensor):
            return "subclass", type(tensor).__name__
        if not tensor.is_cpu:
            return "device", str(tensor.device)
        if tensor.is_nested or tensor.layout != torch.strided:
            return "layout", "nested" if tensor.is_nested else str(tensor.layout)
        if tensor.is_neg():
            return "layout", "a view with the negative bit"
        if tensor.is_quantized:
            return "dtype", f"no kernel computes in {tensor.dtype}"
    if compat.has_function_mode():
        return "tracing", "a function mode is active"
    if compat.is_transforming():
        return "tracing", "a torch.func transform is active"
    if compat.is_in_forward_ad():
        return "autograd", "forward-mode differentiation is active"
    return "unimplemented", "an argument is neither a tensor with storage nor a real number"


def _share_memory(first: Tensor, second: Tensor) -> bool:
    addresses = compat.address(first), compat.address(second)
    return aliasing.share_memory(meta_of(first), addresses[0], meta_of(second), addresses[1])


class Hooks(NamedTuple):
    """What ``native/python/`` calls and reads."""

    watched: Callable[..., Tensor] = _watched
    unusual: Callable[..., Tensor] = _unusual
    learn: Callable[..., Known] = _learn
    resize: Callable[..., Binding] = _resize
    differentiate: Callable[..., Tensor] = _differentiate
    fall_back: Callable[..., Tensor] = _fall_back
    check_writable: Callable[..., None] = destination.check_writable
    share_memory: Callable[..., bool] = _share_memory
    prepare: Callable[..., object] = staging.prepare
    build: Callable[..., object] = plans.supply
    repair: Callable[..., None] = repair
    deliver: Callable[..., Tensor] = staging.deliver
    publish: Callable[..., None] = plans.publish
    error_for: Callable[[int], Exception] = native.error_for
    learn_step: Callable[..., Known] = _learn_step
    resize_step: Callable[..., Binding] = program_steps.resize
    run_step: Callable[..., None] = program_steps.run_step
    repair_step: Callable[..., None] = program_steps.repair_step
    buffer_of: Callable[..., Tensor] = PackedWeight._buffer
    tensor_in: Callable[..., Tensor] = program_steps.tensor_in
    new_arena: Callable[[int], Tensor] = program_steps.new_arena
    arenas: object = program_steps.Arenas()
    local_override: Callable[[], object] = settings.local.get
    unsupported_type: type = Unsupported
    packed_type: type = PackedWeight
    listeners: Sequence[object] = listeners.active


front.connect(compat.PROBES, Hooks())
