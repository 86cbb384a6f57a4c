"""A KeyboardInterrupt at any point of a call reaches the caller, and leaves the cache whole."""

import gc
import inspect
import itertools
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.outcomes import on_route
from torch import nn

import primcache
from primcache.core import cache, native, settings
from primcache.models.programs.runner import Runner
from primcache.observe import listeners

CAPACITY = 2


def is_interrupted(action, point):
    """Interrupts at one of the points where Python looks for signals, if there are so many.

    They are the start of a function, which may be a finaliser, and the return from a builtin.
    """
    points = itertools.count()
    fired = []

    def interrupt(frame, event, _):
        # Closing a generator looks like a start, but runs no instruction.
        starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and next(points) == point:
            fired.append(traceback.extract_stack(frame, 4))
            raise KeyboardInterrupt

    gc.disable()  # or the finalisers of other tests' objects would run
    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert not fired, f"the interrupt was lost in {fired}"
    return False


def is_free(lock):
    return lock.acquire(blocking=False) and not lock.release()


@pytest.fixture
def living_plans(monkeypatch):
    """Counts the plans with kernels of oneDNN's that were built in the test, and are still held."""
    references = []

    class Watched(native.Plan):
        def __init__(self, steps):
            if steps.primitives:
                references.append(weakref.ref(self))
            super().__init__(steps)

    def count():
        references[:] = [reference for reference in references if reference()]
        return len(references)

    monkeypatch.setattr(native, "Plan", Watched)
    return count


def norm(length, **settings):
    input = torch.arange(float(length))
    with primcache.override(route="onednn", **settings):
        result = primcache.layer_norm(input, (length,))
    assert torch.allclose(result, F.layer_norm(input, (length,)), atol=1e-5)


def fill_the_cache():
    primcache.clear()
    primcache.configure(capacity=CAPACITY)
    for length in (4, 5):
        norm(length)
    for length in (6, 7):
        norm(length, bypass_dynamic="always")


def assert_cache_works(lengths):
    for length in lengths:
        norm(length)
        before = primcache.stats()
        norm(length)
        step = primcache.stats() - before
        assert (step.hits, step.calls) == (1, 1)
        assert step.entries <= CAPACITY


ROW = torch.ones(9)
ACTIONS = {
    "a miss that evicts": lambda: primcache.layer_norm(ROW, (9,)),
    "a miss that takes a spare plan": lambda: primcache.layer_norm(ROW[:6], (6,)),
    "a softmax": lambda: primcache.softmax(ROW),
    "a bypass": lambda: primcache.relu_(ROW),
    "a smaller capacity": lambda: cache.plans.resize(1),
    "clear": primcache.clear,
}


@pytest.mark.parametrize(
    ("name", "route"),
    [*((name, "onednn") for name in ACTIONS), ("a softmax", "fastest"), ("a bypass", "fastest")],
)
def test_an_interrupt_at_any_point(name, route, living_plans, monkeypatch):
    monkeypatch.setattr(cache, "SPARE_PLANS", 2)
    with on_route(route), ThreadPoolExecutor(1) as another_thread:
        ACTIONS[name]()
        for point in itertools.count():
            fill_the_cache()
            if not is_interrupted(ACTIONS[name], point):
                break
            assert all(another_thread.map(is_free, (native.building, listeners.lock))), point
            assert_cache_works((9, 6, 4))
            # The native index holds no plan that the cache can no longer evict.
            primcache.configure(capacity=0)
            cache.plans.forget_signatures()
            assert (living_plans(), primcache.stats().entries) == (0, 0), point
    assert point > 5


@pytest.mark.parametrize("route", ["fastest", "onednn"])
def test_an_interrupt_at_any_point_of_a_compiled_models_run(route, monkeypatch):
    """The run is called directly, since Dynamo's guards drop any exception that they meet."""
    runs, call = [], Runner.program

    def noted(*arguments):
        runs.append(partial(call, *arguments))
        return call(*arguments)

    monkeypatch.setattr(Runner, "program", noted)
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8)).eval()
    torch.compiler.reset()
    with on_route(route), torch.no_grad():
        expected = torch.compile(model, backend="primcache")(torch.randn(3, 8))
        (run,) = runs
        for point in itertools.count():
            if not is_interrupted(run, point):
                break
            assert torch.equal(*run(), expected), point
    assert point > 10


def test_an_interrupt_at_any_point_of_configure_changes_all_or_nothing(capsys):
    def changed():
        with primcache.record() as recording:
            primcache.softmax(ROW)
            primcache.relu(ROW)
        return {
            settings.process.route == "onednn",
            not recording.events[0].impl.startswith("primcache:"),
            primcache.stats().entries == 1,
            bool(capsys.readouterr().err),
        }

    change = partial(primcache.configure, route="onednn", capacity=1, verbose=2)
    for point in itertools.count():
        primcache.configure(route="fastest", capacity=CAPACITY, verbose=0)
        if not is_interrupted(change, point):
            break
        capsys.readouterr()
        assert len(changed()) == 1, point
    assert point > 20
    assert changed() == {True}
