"""The interpreter exits while other threads are in the middle of calls."""

import itertools
import signal

import pytest
from support.processes import run_python

PROGRAM = """
    import atexit, itertools, sys, threading
    import torch
    import primcache

    primcache.configure(route={route!r})
    x, weight = torch.randn(2, 1024, 1024)
    rows = [(x[:count], torch.empty(count, 1024)) for count in range(1, 200)]

    def products(out):
        primcache.matmul(x, weight, out=out)

    def hits(out):
        primcache.softmax(out[:4])

    def builds(out, pairs=itertools.cycle(rows)):
        source, result = next(pairs)
        primcache.mish(source, out=result)

    work, daemon = {work}, {daemon}
    if work is builds:
        primcache.configure(capacity=4, onednn_capacity=4, bypass_dynamic="never")
    busy = threading.Barrier(5)

    def keep_calling(out):
        work(out)
        busy.wait()
        for _ in itertools.count() if daemon else range(20):
            work(out)

    for _ in range(4):
        threading.Thread(target=keep_calling, args=(torch.empty_like(x),), daemon=daemon).start()
    atexit.register(lambda: print(primcache.softmax(torch.ones(2)).tolist()))
    busy.wait()
    sys.exit(7)
"""
ATTEMPTS = [0, *(pytest.param(attempt, marks=pytest.mark.long) for attempt in range(1, 6))]


def assert_exits_cleanly(**choices):
    finished = run_python(PROGRAM.format(**choices), check=False, timeout=120)
    assert (finished.returncode, finished.stdout, finished.stderr) == (7, "[0.5, 0.5]\n", "")


@pytest.mark.parametrize("attempt", ATTEMPTS)
@pytest.mark.parametrize(
    ("work", "route"),
    [("products", "onednn"), *itertools.product(["hits", "builds"], ["onednn", "fastest"])],
)
def test_exit_with_busy_daemon_threads(work, route, attempt):
    assert_exits_cleanly(work=work, route=route, daemon=True)


def test_exit_waits_for_other_threads():
    assert_exits_cleanly(work="builds", route="onednn", daemon=False)


def test_a_real_abort_is_not_hidden():
    program = """
        import ctypes, resource, threading, torch
        import primcache

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        def call_then_abort():
            primcache.exp(torch.ones(1))  # which installs the handler
            ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev()

        threading.Thread(target=call_then_abort).start()
    """
    assert run_python(program, check=False, timeout=120).returncode == -signal.SIGABRT
