"""The private names of Dynamo that capture needs. Importing this takes a second or two."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import config, convert_frame, eval_frame, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileId, TracingContext, tracing
from torch.fx.experimental import _config as shapes_config

lock = convert_frame.compile_lock
"""Dynamo traces on one thread at a time."""

_OUTSIDE = "TYPE_MATCH", "TENSOR_MATCH", "DUPLICATE_INPUT"
_SETTINGS = {
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "record_runtime_overhead": False,
}


def trace(
    function: Any,
    arguments: tuple[Any, ...],
    backend: Callable[..., Any],
    open_numbers: str,
    opaque: type[torch.Tensor],
) -> tuple[Callable[[Mapping[str, Any]], bool], Callable[..., Any]]:
    """Traces a function of no globals as one graph, with every size left open. Runs none of it.

    Gives the check of its guards, which takes the arguments by name, and what to call in its place.
    Nothing enters Dynamo's own cache, so its limit on graphs doesn't apply. `open_numbers` is a
    pattern for the integers that are left open although a module holds them. Tensors of the class
    `opaque` are guarded as plain ones are, and not by what they hold.
    """
    namespace: dict[str, Any] = {"__name__": function.__module__, "__builtins__": __builtins__}
    function = types.FunctionType(function.__code__.replace(), namespace)
    with (
        utils.get_metrics_context(),
        utils.dynamo_timed("primcache"),
        eval_frame.set_enable_dynamic(True),
        config.patch(_SETTINGS),
        torch.compiler.config.patch(dynamic_sources=open_numbers),
        # Sizes that are equal by chance would share a symbol, and their next values a new trace.
        shapes_config.patch(use_duck_shape=False),
    ):
        with torch_function_mode_stack_state_mgr:
            captured = convert_frame.fullgraph_capture(function, arguments)
        output, graph = captured.graph_capture_output, captured.backend_input
        if graph is not None:
            # All traces count as those of one function, of which `explain` tells the latest.
            graph.graph_module.meta["dynamo_compile_id"] = CompileId(
                frame_id=-1, frame_compile_id=0
            )
            with tracing(TracingContext(graph.fake_mode)):
                namespace[graph.backend_id] = backend(graph.graph_module, graph.example_inputs)
        hooks = Hooks(guard_filter_fn=functools.partial(_needed, opaque))
        guards = output.build_guards(function.__code__, hooks).guard_manager
    return guards.check, types.FunctionType(output.bytecode, namespace)


def _needed(opaque: type, guards: Sequence[Any]) -> list[bool]:
    """The guards on the inside of a tensor subclass run Python, which would double their time."""
    insides = tuple({f"{guard.name}." for guard in guards if type(guard.value) is opaque})
    return [
        not any(inside in guard.name for inside in insides)
        and not (type(guard.value) is opaque and guard.guard_type not in _OUTSIDE)
        for guard in guards
    ]


def lift_limit_on_graphs() -> None:
    """Past its limit for a function, Dynamo runs it eagerly. The default is 8."""
    if config._is_default("recompile_limit"):  # type: ignore[attr-defined, unused-ignore]
        config.recompile_limit = config.accumulated_recompile_limit
