"""Finds where a model may skip padding, or why it may not, by running it on a small batch."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from primcache.models import recognition
from primcache.models.padding import skipping
from primcache.models.padding.skipping import (
    ENCODER,
    FEED_FORWARD,
    HEAD,
    METHODS,
    ROWS,
    STACK,
    Positions,
)

_MASK = "11111111111", "11111000000", "00011101111"
"""No padding, padding on the right, and padding on the left with a hole."""
_MIXING_FILES = ("conv", "rnn", "pooling", "batchnorm", "instancenorm", "fold")
_MIXING_CLASSES = nn.GroupNorm, nn.LocalResponseNorm

Run = Callable[[], Any]


def _refuse(found: str) -> NoReturn:
    raise ValueError(
        "skip_padding: expected a transformers model of text that mixes positions only through "
        f"masked attention, got {found}"
    )


def roles_in(model: nn.Module, left: Collection[nn.Module]) -> dict[nn.Module, str]:
    """The role of each module that has one. Changes nothing, and raises `ValueError` to refuse."""
    # These are refused unseen, since weights that are zero today would hide them from the trial.
    for name, module in model.named_modules():
        if _mixes_positions(module) or isinstance(module, LazyModuleMixin):
            _refuse(f"one with a {type(module).__name__} at {name or 'its top'!r}")
    stacks = [module for module in model.modules() if _is_stack(module) and module not in left]
    if not stacks:
        _refuse(f"a {type(model).__name__}, in which no such model takes an attention_mask")
    with ExitStack() as undo, torch.no_grad(), torch.random.fork_rng([]):
        for module in model.modules():
            for table in (
                vars(module),
                *(it for it in vars(module).values() if isinstance(it, dict)),
            ):
                undo.callback(_put_back, table, dict(table))
            module.training = False
        undo.enter_context(skipping.suspended())
        before = list(model.modules())
        roles = _Trial(model, stacks).roles(left)
        # BigBird does so for a short text: the trial then says nothing about long ones.
        if list(model.modules()) != before:
            _refuse(f"a {type(model).__name__} that replaces its own modules as it runs")
        return roles


def _put_back(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    is_same = table.keys() == contents.keys() and all(table[it] is contents[it] for it in table)
    if not is_same:
        for key in table.keys() - contents.keys():
            del table[key]
        table.update(contents)


def _mixes_positions(module: nn.Module) -> bool:
    files = {cls.__module__.removeprefix("torch.nn.modules.") for cls in type(module).__mro__}
    # Tokens compete for an expert's capacity, which a small batch doesn't fill.
    has_capacity = bool(getattr(module, "expert_capacity", None))
    return isinstance(module, _MIXING_CLASSES) or has_capacity or bool(files & {*_MIXING_FILES})


def _is_model(module: nn.Module) -> bool:
    bases = {f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__}
    return "transformers.modeling_utils.PreTrainedModel" in bases


def _takes_mask(module: nn.Module) -> bool:
    return (
        _is_model(module) and "attention_mask" in inspect.signature(type(module).forward).parameters
    )


def _is_stack(module: nn.Module) -> bool:
    is_innermost = _takes_mask(module) and sum(map(_takes_mask, module.modules())) == 1
    return is_innermost and "forward" not in vars(module)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape or not expected.numel():
        return actual.shape == expected.shape
    size = float(expected.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual.double(), expected.double(), 0, tolerance * size)


def _noise(result: Tensor) -> float:
    """How far rounding alone may move a result, relative to its size."""
    return max(1e-5, 2 * torch.finfo(result.dtype).eps)


def _tokens_for(config: object, mask: Tensor) -> Tensor:
    count = min(getattr(config, "vocab_size", None) or 16, 1000)
    tokens: Tensor = count - 1 - torch.arange(mask.numel(), device="cpu") * 7 % (count // 2)
    return tokens.view_as(mask).where(mask != 0, getattr(config, "pad_token_id", None) or 0)


class _Trial:
    def __init__(self, model: Any, stacks: list[Any]) -> None:
        self.model, self.stacks = model, dict.fromkeys(stacks, STACK)
        self.mask = torch.tensor([[*map(int, row)] for row in _MASK], device="cpu")
        self.tokens = _tokens_for(stacks[0].config, self.mask)
        self.positions: Positions | None = None
        # For each stack that would skip, its first result in the latest run.
        self.states: dict[nn.Module, list[Tensor]] = {}
        # For each part, its arguments in each call that would skip; None if they aren't rows.
        self.calls: defaultdict[nn.Module, list[Any]] = defaultdict(list)
        self.parts = {it for stack in stacks for it in stack.modules()} - {*stacks}

    def roles(self, left: Collection[nn.Module]) -> dict[nn.Module, str]:
        run, expected = self._first_run()
        linears = {it for it in self.calls if recognition.storage_of(it) and self._gets_rows(it)}
        self.stacks |= dict.fromkeys(self._encoders(run), ENCODER)
        roles = {stack: self.stacks[stack] for stack in self.states}
        for head in filter(_is_model, self.model.modules()):
            if head not in roles and not self.states.keys().isdisjoint(head.modules()):
                roles[head] = HEAD
        for part in self.calls:
            inside = set(part.modules())
            products = {it for it in inside if recognition.storage_of(it)}
            is_free = inside.isdisjoint(left) and _can_change_class(part)
            if is_free and products and products <= linears and (role := self._role_of(part)):
                roles[part] = role
        with self._hooks(self._scramble, linears | {it for it in roles if roles[it] == ROWS}):
            actual = list(_tensors(run()))
        if len(actual) != len(expected) or not all(map(self._agree_where_kept, actual, expected)):
            _refuse(f"a {type(self.model).__name__} whose results depend on its padding")
        return roles

    def _ways_to_call(self) -> Iterator[Run]:
        tokens = self.tokens
        batch = {"input_ids": tokens, "attention_mask": self.mask}
        yield lambda: self.model(**batch)
        yield lambda: self.model(**batch, decoder_input_ids=tokens[:1, :5].expand(len(tokens), -1))
        yield lambda: self.model(tokens, self.mask)
        yield lambda: self.model(dict(batch))

    def _first_run(self) -> tuple[Run, list[Tensor]]:
        errors, has_run = [], False
        for run in self._ways_to_call():
            self.calls.clear()
            self.states.clear()
            try:
                with self._hooks(self._note, self.parts):
                    results = [each.clone() for each in _tensors(run())]
            except Exception as error:  # foreign code, called in a way that it may not take
                errors.append(f" ({type(error).__name__}: {error})")
                continue
            if results and self.states:
                return run, results
            has_run |= bool(results)
        if has_run:
            _refuse(
                f"a {type(self.model).__name__} that never gives the model inside it just text "
                "and its attention_mask"
            )
        _refuse(
            f"a {type(self.model).__name__} that can't be tried on input_ids and an attention_mask"
            f"{''.join(errors[:1])}: if it wraps such a model, optimise that one"
        )

    def _hooks(self, hook: Callable[..., Any], parts: Collection[nn.Module]) -> ExitStack:
        undo, self.positions = ExitStack(), None
        for stack in self.stacks:
            vars(stack)["forward"] = self._observed(stack)
            undo.callback(vars(stack).pop, "forward")
        for part in parts:
            undo.enter_context(part.register_forward_hook(hook, with_kwargs=True))
        return undo

    def _observed(self, stack: nn.Module) -> Callable[..., Any]:
        """In place of its ``forward``, since a wrapper that calls that directly runs no hook."""
        forward = stack.forward

        @wraps(forward)
        def observed(*positional: Any, **named: Any) -> Any:
            names = skipping.parameters_of(type(stack).forward)
            arguments = skipping.named_arguments(names, positional, named)
            self.positions = skipping.positions_of(stack, self.stacks[stack], arguments)
            result = forward(*positional, **named)
            if self.positions:
                self.states[stack] = [each.clone() for each in _tensors(result)][:1]
            self.positions = None
            return result

        return observed

    def _encoders(self, run: Run) -> list[nn.Module]:
        """The stacks whose first position sees the last token. Not all models declare it."""
        models = filter(_is_model, self.model.modules())
        if any(it.can_generate() and not it.config.is_encoder_decoder for it in models):
            return []
        before, tokens = dict(self.states), self.tokens.clone()
        self.tokens[0, -1] = self.tokens[0, -2]
        with self._hooks(self._note, ()):
            run()
        self.tokens.copy_(tokens)
        return [
            stack
            for stack, states in before.items()
            for old, new in zip(states, self.states[stack], strict=True)
            if old.shape[:2] == self.mask.shape and not _agree(new[0, 0], old[0, 0], _noise(old))
        ]

    def _note(self, part: nn.Module, positional: Any, named: Any, result: Any) -> None:
        if not self.positions:
            return
        if hasattr(part, METHODS[FEED_FORWARD]):
            positional, named, result = positional[:1], {}, next(_tensors(result), None)
        has_rows = positional and not named and self.positions.describe((*positional, result))
        self.calls[part].append((self.positions, positional) if has_rows else None)

    def _gets_rows(self, part: nn.Module) -> bool:
        """One that also gets other things could get them in a shape like the mask's."""
        return all(self.calls[part])

    def _role_of(self, part: nn.Module) -> str | None:
        if not self._gets_rows(part):
            return None
        if recognition.storage_of(part):
            return ROWS
        role = FEED_FORWARD if hasattr(part, METHODS[FEED_FORWARD]) else ROWS
        is_row_wise = partial(_is_row_wise, getattr(part, METHODS[role]))
        return role if is_row_wise(*self.calls[part][0]) else None

    def _scramble(self, part: nn.Module, positional: Any, named: Any, result: Any) -> Any:
        if not (self.positions and self.positions.describe([result])):
            return None
        filler = self.positions.spread(self.positions.gather(result))
        return result.where(self.positions.kept[..., None], 1 - 3 * filler)

    def _agree_where_kept(self, actual: Tensor, expected: Tensor) -> bool:
        if actual.shape == expected.shape and actual.shape[:2] == self.mask.shape:
            actual, expected = actual[self.mask != 0], expected[self.mask != 0]
        elif actual.dim() == 4 and (actual.shape[0], actual.shape[2]) == self.mask.shape:
            actual, expected = (it.transpose(1, 2)[self.mask != 0] for it in (actual, expected))
        return _agree(actual, expected, 1e-5)


def _can_change_class(part: nn.Module) -> bool:
    is_patched = any(method in vars(part) for method in METHODS.values())
    if is_patched or parametrize.is_parametrized(part) or isinstance(part, torch.jit.ScriptModule):
        return False
    return not (recognition.is_known(part) and recognition.obstacle(part, None))


def _is_row_wise(method: Any, positions: Positions, arguments: tuple[Tensor, ...]) -> bool:
    """Whether it gives the same rows when they are gathered, and writes to no argument."""
    given = [each.clone() for each in arguments]
    try:
        expected = positions.gather(method(*given))
        actual = method(*map(positions.gather, arguments))
    except Exception:  # foreign code, given a shape that it may not take
        return False
    return all(map(torch.equal, given, arguments)) and _agree(actual, expected, _noise(expected))
