"""Runs in the environment of `make test-sanitizers`, whose extension is instrumented."""

import os
from pathlib import Path

import pytest
import torch
from support.outcomes import ISAS, on_route
from support.processes import run_python
from support.workload import mixed_calls

import primcache
from primcache import _native
from primcache.core import native

# Python and torch leak a little of their own, so the tests look at who allocated each leak.
EVICT_AND_LOOK_FOR_LEAKS = """
    import ctypes, gc, os
    from concurrent.futures import ThreadPoolExecutor
    import primcache
    from primcache.core import native
    from support.workload import mixed_calls

    def work():
        for rows in (3, 9, 40):
            assert all(call.is_right() for call in mixed_calls(rows))

    def live_plans():
        return [value for value in gc.get_objects() if type(value) is native.Plan]

    for route in ("fastest", "onednn"):
        primcache.configure(route=route, capacity=4, bypass_dynamic="never")
        with ThreadPoolExecutor(1) as pool:  # its stream and scratch memory must end with it
            pool.submit(work).result()
    assert primcache.stats().evictions > 20
    if os.environ["NEVER_FREE"]:
        for plan in live_plans():
            native.ffi.gc(plan.handle, None)
        del plan
    primcache.configure(capacity=0, onednn_capacity=0)
    primcache.clear()  # bounded, but the sanitizer can't see what Python's own heap holds
    gc.collect()
    assert not live_plans()
    ctypes.CDLL(None).__lsan_do_recoverable_leak_check()
"""


def native_leaks(never_free=""):
    options = "detect_leaks=1:leak_check_at_exit=0:symbolize=0"
    finished = run_python(EVICT_AND_LOOK_FOR_LEAKS, ASAN_OPTIONS=options, NEVER_FREE=never_free)
    assert "fatal error" not in finished.stderr
    leaks = finished.stderr.split("\n\n")
    return [leak for leak in leaks if "_native.abi3.so" in leak or "libdnnl" in leak]


def test_the_extension_is_instrumented():
    binary = Path(_native.__file__).read_bytes()
    assert b"__asan_report_load8" in binary
    assert b"__ubsan_handle" in binary
    assert "libasan" in os.environ["LD_PRELOAD"]


def test_the_widest_loops_run_on_any_processor():
    assert native.features(None).is_emulated == (os.environ["EMULATE"] == "ON" and "avx2" in ISAS)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rows", [1, 7, 131, 700])
@pytest.mark.parametrize("route", ["onednn", *ISAS[-2:]])
def test_every_kind_of_plan_runs_clean(rows, threads, route):
    torch.set_num_threads(threads)
    primcache.configure(capacity=4)
    with on_route(route):
        assert [call.name for call in mixed_calls(rows) if not call.is_right()] == []


def test_eviction_leaks_nothing():
    assert native_leaks() == []


@pytest.mark.long
def test_plans_that_are_never_freed_show_as_leaks():
    assert native_leaks(never_free="1")
