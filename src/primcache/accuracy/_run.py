"""One seeded call of a model, and everything that it returned, wrote and differentiated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from primcache.accuracy._copies import Subject
from primcache.accuracy._embeddings import pooled
from primcache.accuracy._padding import Padding
from primcache.accuracy._randomness import seeded
from primcache.accuracy._values import frozen, identical, snapshot, tensors
from primcache.observe.counters import Stats
from primcache.pytorch import compat
from primcache.pytorch.control import stats

Candidate = Callable[[Any], Callable[..., Any]]
Trace = list[tuple[str, list[Tensor]]]


@dataclass(frozen=True)
class Conditions:
    training: bool
    autocast: torch.dtype | None
    traced: bool = False
    """Whether to keep the output of every submodule."""
    padding: Padding | None = None
    skips_padding: bool = False
    """Whether padded positions have no defined value, and so are left out of every output."""


@dataclass
class Run:
    results: dict[str, Tensor]
    """The outputs, and in training the loss and the gradients."""
    state: dict[str, Tensor]
    """Buffers and inputs after the call."""
    written: set[str]
    """The names in `state` that the call changed."""
    stats: Stats
    generator_state: Tensor
    trace: Trace = field(default_factory=list)
    embeddings: Tensor | None = None
    """One for each text, if the model is an encoder."""

    @property
    def values(self) -> dict[str, Tensor]:
        return self.state | self.results

    @property
    def computed_calls(self) -> int:
        """The calls that primcache did not leave to torch."""
        return self.stats.calls - sum(self.stats.fallbacks.values())


def run(
    subject: Subject,
    conditions: Conditions,
    candidate: Candidate | None = None,
    mode: AbstractContextManager[Any] | None = None,
) -> Run:
    """Calls `subject`, which this uses up, through `candidate` if given and inside `mode`."""
    model, inputs = subject
    device = next((each.device for each in subject.tensors() if not each.is_cpu), None)
    device = device or torch.device("cpu")
    model.train(conditions.training)
    parameters = dict(model.named_parameters())
    buffer_names = [name for name, _ in model.named_buffers()]
    with seeded(device), torch.enable_grad():
        function = candidate(model) if candidate else model
    if not callable(function):
        raise TypeError(f"expected the candidate to return a callable, got {function!r}")
    holder = _holder(model, function)
    arguments = tensors(inputs, "input")

    def state() -> dict[str, Tensor]:
        buffers = dict(holder.named_buffers())
        held = tensors(inputs, "input") | {n: buffers[n] for n in buffer_names if n in buffers}
        return {name: frozen(tensor) for name, tensor in held.items()}

    before, counted = state(), stats()
    autocast = torch.autocast(device.type, conditions.autocast, enabled=bool(conditions.autocast))
    with ExitStack() as hooks, seeded(device), torch.set_grad_enabled(conditions.training):
        trace = _watch(holder, hooks) if conditions.traced else []
        with mode or nullcontext(), compat.dynamo_heeding_hooks():
            with autocast:
                output = function(**inputs) if isinstance(inputs, Mapping) else function(*inputs)
            results = snapshot(output, "output")
            if conditions.training:
                with torch.autocast(device.type, enabled=False):
                    results["loss"] = _backward(output)
        generator_state = torch.get_rng_state()
    spent = stats() - counted
    if conditions.training:
        # The candidate may have kept a parameter under another name, or the name for another.
        replacements = {n: p for n, p in holder.named_parameters() if n in parameters}
        for name, tensor in (*replacements.items(), *parameters.items(), *arguments.items()):
            if tensor.is_leaf:
                results |= snapshot(tensor.grad, f"{name}.grad")
    after = state()
    written = {n for n in after if n not in before or not identical(before[n], after[n])}
    padding = conditions.padding
    embeddings = None if conditions.training else pooled(results, padding)
    if padding and conditions.skips_padding:
        results = {name: padding.left_out_of(name, it) for name, it in results.items()}
        trace = [(name, [padding.left_out_of(name, it) for it in its]) for name, its in trace]
    return Run(results, after, written, spent, generator_state, trace, embeddings)


def _holder(model: nn.Module, function: object) -> nn.Module:
    """The module whose names are the model's: itself, unless the candidate built another."""
    if isinstance(function, nn.Module) and model not in function.modules():
        return function
    return model


def _backward(output: Any) -> Tensor:
    """Differentiates the model's own loss, or else one made from all outputs, and returns it."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        loss = _distance_from_noise(tensors(output, "output"))
    if loss.requires_grad:
        loss.backward()
    return frozen(loss)


def _distance_from_noise(outputs: dict[str, Tensor]) -> Tensor:
    # A plain sum is constant after a softmax or a norm, which would leave every gradient at zero.
    total = torch.zeros((), dtype=torch.float64)
    for output in outputs.values():
        values = torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
        if values.is_floating_point() and values.numel():
            values = values.to_dense().cpu().double().flatten()
            # From NumPy, since torch's draws are recorded and replayed.
            target = torch.from_numpy(np.random.default_rng(0).standard_normal(len(values)))
            # Linear far from the target, so that a mask's fill value can't swamp the gradients.
            values = torch.where(values.isfinite(), values, target).clamp(-1e30, 1e30)
            distance = nn.functional.huber_loss(values, target, reduction="sum", delta=4.0)
            total = total + distance / len(values) ** 0.5
    return total


def _watch(model: nn.Module, hooks: ExitStack) -> Trace:
    """A list that will get each submodule's name and output as it returns."""
    trace: Trace = []

    def recorder(name: str) -> Callable[[nn.Module, Any, Any], None]:
        return lambda module, arguments, output: trace.append((name, _cloned(output)))

    for name, module in model.named_modules():
        if name and not isinstance(module, torch.jit.ScriptModule):
            hooks.enter_context(module.register_forward_hook(recorder(name)))
    return trace


def _cloned(output: object) -> list[Tensor]:
    # Plainer than `snapshot`, so that torch.compile can trace it without splitting the graph.
    if isinstance(output, Tensor):
        return [output.detach().clone()]
    parts = list(output.values()) if isinstance(output, dict) else output
    if isinstance(parts, tuple | list):
        return [tensor for part in parts for tensor in _cloned(part)]
    return []
