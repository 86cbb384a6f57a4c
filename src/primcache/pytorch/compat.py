"""Every name of torch's that is private or undocumented. A new torch can break only this module."""

from __future__ import annotations

import ctypes
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad, profiler
from torch.fx import Node
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C

is_jit_tracing: Callable[[], bool] = _C._is_tracing
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
"""Whether a ``torch.func`` transform is active."""
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
has_flash_attention: Callable[[], bool] = _C._get_flash_sdp_enabled
_frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback
without_function_modes = _C.DisableTorchFunction
hidden_from_dynamo = _disable_dynamo
native_functions = _C._nn
no_torch_function = _C._disabled_torch_function_impl
map_only: Callable[..., Any] = _pytree.tree_map_only

allocate: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]
allocate = _C._dynamo.guards._empty_strided_cpu
"""Inductor's allocator skips the dispatcher, which is most of the cost of a small tensor."""


def is_in_forward_ad() -> bool:
    return bool(forward_ad._current_level >= 0)


def is_traced_by_another() -> bool:
    """Whether a tracer records torch's calls, or Dynamo waits for a frame that it can take."""
    return bool(is_jit_tracing() or count_dispatch_modes() or _frame_callback())


def is_profiling() -> bool:
    return bool(profiler._is_profiler_enabled)


def has_only_a_default_device() -> bool:
    """Whether function modes are active, and all are those of ``with torch.device(...)``."""
    modes = torch.overrides._get_current_function_mode_stack()
    return has_function_mode() and all(type(mode) is DeviceContext for mode in modes)


def flags() -> tuple[object, ...]:
    """The process-wide settings that a result's dtype or layout may depend on."""
    return torch.get_default_dtype(), _C._get_mkldnn_enabled(), _C._get_nnpack_enabled()


@contextmanager
def unseen_by_jit() -> Iterator[None]:
    """``torch.jit.trace`` records each size that is read, and warns when one is compared."""
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


def lift_limit_on_graphs() -> None:
    """Past its limit for a function, Dynamo runs it eagerly. The default is 8."""
    config = sys.modules["torch._dynamo"].config
    if config._is_default("recompile_limit"):
        config.recompile_limit = config.accumulated_recompile_limit


def dynamo_heeding_hooks() -> AbstractContextManager[Any]:
    """Otherwise a graph compiled now would go on being used once its modules have hooks."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.config.patch(skip_nnmodule_hook_guards=False) if dynamo else nullcontext()


address: Callable[[Tensor], int] = methodcaller("const_data_ptr")
"""``data_ptr``, without clearing a mark or moving copy-on-write storage."""
version: Callable[[Tensor], int] = attrgetter("_version")
has_storage: Callable[[Tensor], bool] = _C._has_storage


@contextmanager
def without_modes() -> Iterator[None]:
    """Operators run as in a fresh process, and no tracer sees them."""
    with (
        unseen_by_jit(),
        without_function_modes(),
        _disable_current_modes(),
        _C._DisableFuncTorch(),
    ):
        yield


def count_running_operators() -> int:
    """How many calls of our registered operators this thread is in. Each holds its arguments."""
    calls = (type(torch.ops.aten.alias).__call__, type(torch.ops.aten.alias.default).__call__)
    codes = [call.__code__ for call in calls]
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code in codes)
    return sum(str(frame.f_locals["self"]).startswith("primcache.") for frame in frames)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


impl_address: Callable[[Tensor | torch.UntypedStorage], int] = attrgetter("_cdata")
"""Of the C++ object behind a tensor or a storage."""
lazy_clone: Callable[[Tensor], Tensor] = methodcaller("_lazy_clone")
is_copy_on_write: Callable[[Tensor], bool] = _C._is_cow_tensor
LAZY_CLONE = "_lazy_clone"


def holders(tensor: Tensor) -> int:
    """How many tensors are on this one's storage."""
    storage = tensor.untyped_storage()
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def references(tensor: Tensor) -> int:
    """How often C++ refers to this very tensor: from views, autograd, a running call or DLPack."""
    return int(tensor._use_count()) - 1  # type: ignore[attr-defined]


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that autograd knows this one to be a view of."""
    return tensor._base


def why_view_is_frozen(view: Tensor) -> str | None:
    """How a view was made, if autograd can't rewrite its history."""
    origin = _C._autograd._get_creation_meta(view)
    return None if origin == _C._autograd.CreationMeta.DEFAULT else origin.name


def has_lost_its_memory(tensor: Tensor) -> bool:
    if not _C._has_storage(tensor) or tensor._is_zerotensor():
        return False
    return tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def convolution_format(input: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """The format of eager's result. `options` are those of ``torch.convolution``, after bias."""
    backend = _C._select_conv_backend(input, weight, None, *options)
    return _C._conv_determine_backend_memory_format(input, weight, backend)  # type: ignore[no-any-return]


def looks_channels_last(images: Tensor) -> bool:
    """How torch's kernels take a tensor whose gaps or sizes of 1 leave room for doubt."""
    return suggest_memory_format(images) != torch.contiguous_format


def is_fake(value: object) -> bool:
    return type(value) is torch._subclasses.FakeTensor


def is_erased(node: Node) -> bool:
    return node._erased


def is_compiled(module: nn.Module) -> bool:
    """By ``torch.compile`` of the module or of its ``forward``, or by ``Module.compile``."""
    forward = vars(module).get("forward")
    is_disabled = getattr(forward, "_torchdynamo_disable", False)
    is_wrapped = hasattr(forward, "_torchdynamo_orig_callable") and not is_disabled
    return is_wrapped or module._compiled_call_impl is not None


COMPILED_CHILD = "_orig_mod"
"""The name under which the result of ``torch.compile`` holds the model."""

GraphBreak = tuple[str, list[tuple[str, int]]]
"""Dynamo's reason, and the files and lines of the stack, outermost first."""


def _as_graph_break(found: Any) -> GraphBreak:
    return str(found.reason), [(it.filename, it.lineno) for it in found.user_stack or ()]


def graph_break_of(graph: nn.Module) -> GraphBreak | None:
    """What ended one of Dynamo's graphs before its function did."""
    found = getattr(graph, "compile_subgraph_reason", None)
    return _as_graph_break(found) if found and found.graph_break else None


def graph_breaks() -> list[GraphBreak]:
    """All since ``torch.compiler.reset``."""
    dynamo = sys.modules.get("torch._dynamo")
    return [*map(_as_graph_break, dynamo.utils.graph_break_reasons)] if dynamo else []


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def count_dynamo_graphs() -> int:
    """All that Dynamo has handed to any backend."""
    dynamo = sys.modules.get("torch._dynamo")
    return int(dynamo.utils.counters["stats"]["unique_graphs"]) if dynamo else 0


def traced_function_id(graph: Any) -> object:
    """Equal for the graphs that Dynamo compiles from one function under different guards."""
    return getattr(graph.meta.get("dynamo_compile_id"), "frame_id", object())


def padding_amounts(convolution: Any) -> Sequence[int]:
    """A convolution module's padding, as ``pad`` takes it."""
    return convolution._reversed_padding_repeated_twice  # type: ignore[no-any-return]


convolving_method: Callable[[nn.Module], object] = attrgetter("_conv_forward")
"""What a convolution module's ``forward`` calls."""


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """What ``Module.to`` does, with any function."""
    converted: nn.Module = model._apply(convert)
    return converted


def remove_hook(module: nn.Module, hook: object) -> None:
    """A hook's handle would not follow the module through a copy or a pickle."""
    for hooks in (module._load_state_dict_pre_hooks, module._state_dict_hooks):
        for key in [key for key, each in hooks.items() if getattr(each, "hook", each) is hook]:
            del hooks[key]


@contextmanager
def hiding_parameters(module: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """They are None for a while, and keep their places."""
    hidden = {name: module._parameters[name] for name in names}
    try:
        module._parameters.update(dict.fromkeys(hidden))
        yield
    finally:
        module._parameters.update(hidden)


PARAMETER_FLAG = "_is_param"
"""What ``nn.Parameter`` sets on an instance of a tensor subclass, which keeps its class."""


def exchange(first: Tensor, second: Tensor) -> None:
    """Swaps two tensors' classes and all that torch has of them, but not their attributes.

    ``torch.utils.swap_tensors`` refuses a tensor that Dynamo or a graph has seen.
    """
    _C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def as_inference_tensors(is_inference: bool) -> AbstractContextManager[Any]:
    """New tensors are inference tensors, or are not. Nothing changes if that is so already."""
    is_so = torch.is_inference_mode_enabled() == is_inference
    return nullcontext() if is_so else torch.inference_mode(is_inference)


def wrapper_like(cls: type, tensor: Tensor, strides: Sequence[int]) -> Any:
    """An instance of a tensor subclass that has metadata, and no memory."""
    make: Any = Tensor._make_wrapper_subclass
    # A storage that claimed to have bytes would crash whatever copied or shared it.
    return make(
        cls, tensor.shape, strides, dtype=tensor.dtype, device=tensor.device, storage_size=0
    )


def subclass_over(cls: type, tensor: Tensor) -> Any:
    """An instance of a tensor subclass on this tensor's memory."""
    make: Any = Tensor._make_subclass
    return make(cls, tensor)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The values that a call of an ATen operator writes to."""
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    written = [given.get(it.name) for it in declared if it.alias_info and it.alias_info.is_write]
    return list(_pytree.tree_leaves(written))


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(
        nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    )


def has_only_weight_norm(module: nn.Module) -> bool:
    """Whether its forward hooks do nothing but compute its weight."""
    kinds = [isinstance(hook, WeightNorm) for hook in module._forward_pre_hooks.values()]
    return kinds == [True] and not module._forward_hooks


weight_norm = torch._weight_norm
WeightNormParametrization = nn.utils.parametrizations._WeightNorm
FUSED_ATTENTION, FUSED_ENCODER_LAYER = (
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
)
"""The names in ``torch`` of what the fast paths of its transformer modules call."""


def last_pre_hook(module: nn.Module) -> Any:
    return next(reversed(module._forward_pre_hooks.values()), None)


def has_one_width(attention: nn.MultiheadAttention) -> bool:
    return bool(attention._qkv_same_embed_dim)


def _symbol(name: str) -> int | None:
    """The address of one of torch's C or C++ functions."""
    return ctypes.cast(ctypes.CDLL(_C.__file__)[name], ctypes.c_void_p).value


def copy_on_write_functions() -> tuple[int | None, int | None]:
    """The materializer and the deleter that a lazy clone gives a storage."""
    return (
        _symbol("_ZN3c104impl3cow15materialize_cowEPNS_11StorageImplE"),
        _symbol("_ZN3c104impl3cow11cow_deleterEPv"),
    )


PROBES = SimpleNamespace(
    exchange=Tensor.__dlpack_c_exchange_api__,
    tensor_type=Tensor,
    parameter_type=nn.Parameter,
    dtype_type=torch.dtype,
    watchers=(count_dispatch_modes, has_function_mode, is_jit_tracing),
    variables=(
        (vars(forward_ad), "_current_level", -1),
        (vars(profiler), "_is_profiler_enabled", False),
    ),
    threads=torch.get_num_threads,
    is_grad_enabled=torch.is_grad_enabled,
    is_inference_mode=torch.is_inference_mode_enabled,
    any_tensor=allocate((0,), (1,), torch.float32),
    is_copy_on_write=is_copy_on_write,
    symbol=_symbol,
    allocate=allocate,
    increment_versions=_C._increment_version,
)
"""What ``native/python/tensors.cpp`` asks torch."""
