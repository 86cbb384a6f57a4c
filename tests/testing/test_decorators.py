"""A decorator covers a function of any kind for as long as that runs."""

import asyncio
import inspect

import pytest
import torch

import primcache
from primcache.testing import expect_no_misses, expect_warm

DOUBLES = torch.zeros(2, dtype=torch.float64)


def function(work):
    work()


async def coroutine(work):
    await asyncio.sleep(0)
    work()


def generator(work):
    yield
    work()


async def stream(work):
    yield
    await asyncio.sleep(0)
    work()


class Endpoint:
    async def __call__(self, work):
        await coroutine(work)


def finish(started):
    async def consume():
        return [item async for item in started]

    if inspect.isgenerator(started):
        list(started)
    elif started is not None:
        asyncio.run(consume() if inspect.isasyncgen(started) else started)


KINDS = pytest.mark.parametrize("kind", [function, coroutine, generator, stream, Endpoint()])


@KINDS
@pytest.mark.parametrize(
    ("guard", "complaint"), [(expect_warm, "ms of building"), (expect_no_misses, "no cache miss")]
)
def test_a_guard_judges_each_call(kind, guard, complaint):
    primcache.configure(route="onednn")
    guarded, work = guard()(kind), lambda: primcache.softmax(torch.zeros(2, 3))
    with pytest.raises(AssertionError, match=complaint):
        finish(guarded(work))
    finish(guarded(work))


@KINDS
def test_an_override_holds_inside_and_ends_with_the_call(kind):
    with pytest.raises(primcache.FallbackError):
        finish(primcache.override(strict=True)(kind)(lambda: primcache.softmax(DOUBLES)))
    primcache.softmax(DOUBLES)


@KINDS
def test_a_warm_up_holds_inside(kind):
    def work():
        for length in range(2, 60):
            primcache.softmax(torch.zeros(2, length))

    with primcache.record() as recording:
        finish(primcache.warming_up()(kind)(work))
    assert {event.outcome for event in recording.events} == {"miss"}


def test_reasons_from_an_iterator_hold_for_every_call():
    guarded = expect_warm(0, fallbacks=iter(["dtype"]))(primcache.softmax)
    assert torch.equal(guarded(DOUBLES), guarded(DOUBLES))


def is_strict():
    try:
        primcache.softmax(DOUBLES)
    except primcache.FallbackError:
        return True
    return False


def test_a_generator_keeps_its_protocol_and_its_override_to_itself():
    closed = []

    @primcache.override(strict=True)
    def echo():
        try:
            sent = yield is_strict()
            yield sent
        except KeyError:
            yield "caught"
        finally:
            closed.append(is_strict())

    items = echo()
    assert (next(items), is_strict(), items.send(5)) == (True, False, 5)
    assert items.throw(KeyError()) == "caught"
    items.close()
    assert closed == [True]


def test_a_stream_keeps_its_override_to_itself_and_can_be_cancelled():
    closed = []

    @primcache.override(strict=True)
    async def tokens():
        try:
            yield is_strict()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            closed.append(is_strict())

    async def consume():
        dropped, cancelled = tokens(), tokens()
        assert (await anext(dropped), await anext(cancelled), is_strict()) == (True, True, False)
        await dropped.aclose()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(cancelled), 0.01)

    asyncio.run(consume())
    assert closed == [True, True]
