import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import run_python

import primcache


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_thread_count_is_part_of_the_key_in_every_python_thread(route):
    primcache.configure(route=route)
    x = torch.randn(64, 1024)

    def at(threads):
        torch.set_num_threads(threads)
        torch.testing.assert_close(primcache.softmax(x), x.softmax(-1))
        assert torch.get_num_threads() == threads

    with primcache.record() as recording, ThreadPoolExecutor(1) as pool:
        for threads in (2, 1, 4):
            at(threads)
        list(pool.map(at, (2, 1, 4)))
    assert [event.reason for event in recording.events] == ["cold", *["threads"] * 2, *[None] * 3]
    assert recording.events[1].detail == "threads: 2 -> 1"


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_plans_outlive_eviction_and_clear(route):
    primcache.configure(capacity=1, route=route)
    before, done = primcache.stats(), threading.Event()

    def work(length):
        x = torch.randn(3, length)
        expected = x.softmax(-1)
        results = [
            primcache.softmax_(x.clone()) if index % 2 else primcache.softmax(x)
            for index in range(5000)
        ]
        torch.testing.assert_close(torch.stack(results), expected.expand(5000, -1, -1))

    def keep_clearing():
        while not done.wait(0.001):
            primcache.clear()

    with ThreadPoolExecutor(5) as pool:
        clearing = pool.submit(keep_clearing)
        try:
            list(pool.map(work, (17, 17, 18, 19)))
        finally:
            done.set()
        clearing.result()
    change = primcache.stats() - before
    assert change.calls == 20_000
    assert change.bypasses == {"inplace": 10_000}
    assert change.hits + change.misses == 10_000
    assert change.entries <= 1


def test_one_threads_nan_is_neither_lost_nor_given_to_another():
    primcache.configure(route="onednn", strict=True)

    def work(position):
        x = torch.randn(40_000)
        if position is not None:
            x[position] = torch.nan
        for _ in range(50):
            torch.testing.assert_close(primcache.relu(x), x.relu(), equal_nan=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (None, 0, -1)))


def test_forked_children_compute_and_log_while_the_parent_is_busy(tmp_path):
    finished = run_python(
        """
        import itertools, os, signal, threading, torch, primcache
        torch.set_num_threads(2)
        x = torch.randn(256, 1024)
        expected = x.softmax(-1)
        primcache.softmax(x)
        done = threading.Event()

        def keep_busy():
            for length in itertools.cycle(range(900, 1024)):
                primcache.softmax(x[:, :length].contiguous())
                primcache.clear()
                if done.is_set():
                    return

        busy = threading.Thread(target=keep_busy)
        for index in range(8):
            if index == 1:
                busy.start()
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                with primcache.record() as recording:
                    is_right = torch.allclose(primcache.softmax(x), expected)
                os._exit(0 if is_right and recording.events[0].outcome == "miss" else 1)
            print(os.waitpid(child, 0)[1])
        done.set()
        busy.join()
        assert torch.get_num_threads() == 2
        assert torch.allclose(primcache.softmax(x), expected)
        """,
        PRIMCACHE_VERBOSE="1",
        PRIMCACHE_VERBOSE_FILE=str(tmp_path / "log.%p"),
    )
    assert finished.stdout.split() == ["0"] * 8
    logs = list(tmp_path.iterdir())
    assert len(logs) == 9
    assert all(f"pid:{log.suffix[1:]}\n" in log.read_text() for log in logs)


def test_a_forked_child_regains_its_threads_when_it_asks():
    finished = run_python(
        """
        import os, signal, torch, primcache
        torch.set_num_threads(2)
        x = torch.randn(256, 1024)

        def compute():
            with primcache.override(route="onednn"):
                return primcache.softmax(x), x @ x.T

        expected = primcache.softmax(x), *compute()
        child = os.fork()
        if child == 0:
            signal.alarm(60)
            print(torch.get_num_threads())
            torch.set_num_threads(2)
            before = len(os.listdir("/proc/self/task"))
            torch.testing.assert_close((primcache.softmax(x), *compute()), expected)
            print(len(os.listdir("/proc/self/task")) - before, flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], torch.get_num_threads())
        torch.testing.assert_close(compute(), expected[1:])
        """
    )
    assert finished.stdout.split() == ["1", "1", "0", "2"]
