"""Context managers that, as decorators, cover a coroutine or a generator for as long as it runs.

Those of `contextlib` cover only the call that makes it, in which none of its code runs.
"""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import Context, copy_context
from typing import Any, Generic, ParamSpec, TypeVar, cast

_Value = TypeVar("_Value")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Arguments = ParamSpec("_Arguments")
_Make = Callable[[], AbstractContextManager[object]]


class Block(Generic[_Value]):
    """For one ``with`` statement, or as a decorator for any number of calls."""

    def __init__(self, make: Callable[[], AbstractContextManager[_Value]]) -> None:
        self._make, self._own = make, make()

    def __enter__(self) -> _Value:
        return self._own.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._own.__exit__(*exception)

    def __call__(self, function: _Function) -> _Function:
        return cast(_Function, functools.wraps(function)(_covered(function, self._make)))


def block(
    function: Callable[_Arguments, Iterator[_Value]],
) -> Callable[_Arguments, Block[_Value]]:
    """`contextlib.contextmanager`, for a function that swallows no exception."""
    manager = contextmanager(function)

    @functools.wraps(function)
    def make(*positional: _Arguments.args, **named: _Arguments.kwargs) -> Block[_Value]:
        return Block(lambda: manager(*positional, **named))

    return make


def _covered(function: Callable[..., Any], make: _Make) -> Callable[..., Any]:
    def call(*positional: Any, **named: Any) -> Any:
        with make():
            return function(*positional, **named)

    async def wait(*positional: Any, **named: Any) -> Any:
        with make():
            return await function(*positional, **named)

    def generate(*positional: Any, **named: Any) -> Generator[Any, Any, Any]:
        with _in_own_context(make) as context:
            return (yield from _steps(context, function(*positional, **named)))

    async def stream(*positional: Any, **named: Any) -> AsyncIterator[Any]:
        with _in_own_context(make) as context:
            items = function(*positional, **named)
            step = items.asend(None)
            while True:
                try:
                    item = await _awaited(context, step)
                except StopAsyncIteration:
                    return
                try:
                    step = items.asend((yield item))
                except BaseException as error:
                    step = items.athrow(error)

    # An object's own kind is that of its `__call__`.
    forms = function, type(function).__call__
    for is_of_kind, wrapper in (
        (inspect.iscoroutinefunction, wait),
        (inspect.isgeneratorfunction, generate),
        (inspect.isasyncgenfunction, stream),
    ):
        if any(map(is_of_kind, forms)):
            return wrapper
    return call


@contextmanager
def _in_own_context(make: _Make) -> Iterator[Context]:
    """A generator shares its consumer's context, into which a setting would leak at each item."""
    context, manager = copy_context(), make()
    with ExitStack() as stack:
        context.run(manager.__enter__)
        stack.push(lambda *exception: context.run(manager.__exit__, *exception))
        yield context


def _steps(context: Context, steps: Any) -> Generator[Any, Any, Any]:
    """``yield from steps``, with each step run in `context`."""
    resume, value = steps.send, None
    while True:
        try:
            item = context.run(resume, value)
        except StopIteration as end:
            return end.value
        try:
            resume, value = steps.send, (yield item)
        except BaseException as error:
            resume, value = steps.throw, error


@types.coroutine
def _awaited(context: Context, awaitable: Any) -> Generator[Any, Any, Any]:
    return (yield from _steps(context, awaitable))
