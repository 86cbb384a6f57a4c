"""The private names of Dynamo that capture needs. Importing this takes a second or two."""

from __future__ import annotations

import builtins
import functools
import threading
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import config, convert_frame, eval_frame, utils
from torch._dynamo.hooks import Hooks
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, CompileId, compile_context
from torch.fx.experimental import _config as shapes_config

from primcache.pytorch.trace_examples import example_of

_C: Any = torch._C
_compiler_config: Any = torch.compiler.config
_shapes_config: Any = shapes_config

lock = convert_frame.compile_lock
"""Dynamo traces on one thread at a time."""

_OUTSIDE = "TYPE_MATCH", "TENSOR_MATCH", "DUPLICATE_INPUT"
_IDLE_HOOKS = "._backward_hooks", "._backward_pre_hooks", "hooks_with_kwargs"
"""A trace makes no gradient, and the last only describe the forward hooks, which are guarded."""
_SETTINGS = {
    "specialize_float": True,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "record_runtime_overhead": False,
    # A weak reference to a parameter would make `torch.utils.swap_tensors` refuse it.
    "invalidate_compile_context_weakrefs": True,
}


class Traced(NamedTuple):
    holds: Callable[[Mapping[str, Any]], bool]
    """Checks the guards on the function's arguments, by name."""
    run: Callable[..., Any]
    """To call in the function's place."""
    inlined: Collection[types.CodeType]


def trace(
    function: Any,
    arguments: dict[str, Any],
    backend: Callable[..., Any],
    open_numbers: str,
    opaque: type[torch.Tensor],
) -> Traced:
    """Traces a function of no globals as one graph, with every size left open. Runs none of it.

    Nothing enters Dynamo's own cache, so its limit on graphs doesn't apply. `open_numbers` is a
    pattern for the integers that are left open although a module holds them. Tensors of the class
    `opaque` are guarded as plain ones are, and not by what they hold.
    """
    code = function.__code__.replace()
    namespace: dict[str, Any] = {"__name__": function.__module__, "__builtins__": vars(builtins)}
    compiled = {}

    def compile_graph(module: Any, inputs: Any) -> Any:
        # All traces count as those of one function, of which `explain` tells the latest.
        module.meta["dynamo_compile_id"] = CompileId(frame_id=-1, frame_compile_id=0)
        compiled[module.meta["backend_id"]] = run = backend(module, inputs)
        return run

    with (
        utils.get_metrics_context(),
        utils.dynamo_timed("primcache"),
        compile_context(CompileContext(convert_frame.get_compile_id({}))),
        eval_frame.set_enable_dynamic(True),
        config.patch(_SETTINGS),
        _compiler_config.patch(dynamic_sources=open_numbers),
        # Sizes that are equal by chance would share a symbol, and their next values a new trace.
        _shapes_config.patch(use_duck_shape=False),
        _patched_for_this_thread(torch.random, "set_rng_state", _keep_random_state),
        _patched_for_this_thread(_C, "_select_conv_backend", _select_convolution),
        _patched_for_this_thread(utils, "run_node", _run_on_examples),
    ):
        with torch_function_mode_stack_state_mgr:
            closure: Any = ()
            output = convert_frame.compile_frame(
                code,
                namespace,
                arguments,
                vars(builtins),
                closure,
                compile_graph,
                one_graph=True,
                restart_reasons=set(),
            )
        hooks = Hooks(guard_filter_fn=functools.partial(_needed, opaque))
        guards = output.build_guards(code, hooks).guard_manager
        inlined = set(output.graph_capture_output().traced_code)
        convert_frame.clear_compile_context_weakrefs(output.tracer_output, compile_graph)
    # Dynamo wraps each graph to hide it from itself, and it never sees these run.
    namespace |= compiled
    return Traced(guards.check, types.FunctionType(output.bytecode, namespace), inlined)


@contextmanager
def _patched_for_this_thread(owner: Any, name: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    """`stand_in` gets the usual function before its arguments."""
    usual, thread = getattr(owner, name), threading.get_ident()

    def choose(*positional: Any, **named: Any) -> Any:
        if threading.get_ident() != thread:
            return usual(*positional, **named)
        return stand_in(usual, *positional, **named)

    with mock.patch.object(owner, name, choose):
        yield


def _keep_random_state(*_: object) -> None:
    """A trace draws no number. Going back to the state before it would repeat other threads'."""


def _select_convolution(usual: Any, input: Any, weight: Any, **options: Any) -> Any:
    """torch's choice guards on the size of every layer's images, at the price of many traces.

    It matters only for the result's layout, which is the same for all if nothing is channels-last.
    """
    if input.device.type == "cpu" and input.is_contiguous() and weight.is_contiguous():
        return _C._ConvBackend.Mkldnn
    return usual(input, weight, **options)


def _run_on_examples(
    usual: Any, tracer: Any, node: Any, args: Any, kwargs: Any, module: Any
) -> Any:
    result = example_of(node.target, args, kwargs)
    return usual(tracer, node, args, kwargs, module) if result is None else result


def _needed(opaque: type, guards: Sequence[Any]) -> list[bool]:
    """Guards are most of a block's Python time, and those inside a tensor subclass the slowest."""
    insides = tuple({f"{guard.name}." for guard in guards if type(guard.value) is opaque})
    return [
        not guard.name.endswith(_IDLE_HOOKS)
        and not any(inside in guard.name for inside in insides)
        and not (type(guard.value) is opaque and guard.guard_type not in _OUTSIDE)
        for guard in guards
    ]
