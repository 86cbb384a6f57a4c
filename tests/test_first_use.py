"""What ``import primcache`` does, and what it leaves until it is needed."""

from pathlib import Path

import pytest
import torch
from support.processes import run_python

import primcache

DATA = Path(__file__).parent / "data"
ORDERS = pytest.mark.parametrize("imports", ["torch, primcache", "primcache, torch"])


@pytest.mark.heavy
def test_threads_may_race_to_load_the_public_names():
    run_python("""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import primcache

        names = ["softmax", "matmul", "mish", "add", "conv2d", "layer_norm", "exp", "optimize"]
        start = threading.Barrier(len(names) + 1)

        def load(name):
            start.wait()
            return getattr(primcache, name).__name__

        def load_through_torch():
            start.wait()
            return str(torch.ops.primcache.softmax.default)

        with ThreadPoolExecutor(len(names) + 1) as pool:
            operator = pool.submit(load_through_torch)
            assert list(pool.map(load, names)) == names
            assert operator.result() == "primcache.softmax.default"
    """)


@pytest.mark.heavy
@ORDERS
def test_torch_load_opens_packed_weights_and_optimised_models(imports, tmp_path):
    model = primcache.optimize(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2)))
    torch.save([primcache.pack(torch.eye(3)), primcache.pack(torch.ones(2, 3))], tmp_path / "packs")
    torch.save((model, model(torch.ones(3)).detach()), tmp_path / "model")
    run_python(f"""
        import os, pickle
        import {imports}
        os.chdir({str(tmp_path)!r})
        first, second = torch.load("packs", weights_only=True)
        assert torch.equal(first.unpack(), torch.eye(3)) and second.shape == (2, 3)

        with torch.serialization.safe_globals([torch.nn.Sequential, torch.nn.Linear]):
            model, expected = torch.load("model", weights_only=True)
        with torch.no_grad(), primcache.record() as recording:
            torch.testing.assert_close(model(torch.ones(3)), expected)
        assert [event.op for event in recording.events if event.impl] == ["linear"] * 2

        with torch.serialization.safe_globals([torch.nn.Sequential]):
            try:
                torch.load("model", weights_only=True)
            except pickle.UnpicklingError as error:
                assert "Linear" in str(error)
            else:
                raise AssertionError("a class that the caller has not allowed was loaded")
    """)


@pytest.mark.heavy
def test_loading_a_frozen_model_may_be_the_first_use():
    stored = Path(__file__).with_name("data") / "optimized_model_format_2.pt"
    run_python(f"""
        import torch

        (frozen, _), input, (expected, _) = torch.load({str(stored)!r}, weights_only=False)
        with torch.no_grad():
            torch.testing.assert_close(frozen(input), expected)
    """)


@pytest.mark.heavy
@ORDERS
def test_torch_export_load_opens_a_stored_program(imports):
    run_python(f"""
        import {imports}
        module = torch.export.load({str(DATA / "exported_program_1.pt2")!r}).module()
        x = torch.randn(3, 4)
        torch.testing.assert_close(module(x), ((x @ x.T).relu() * 0.5).softmax(0).log_softmax(-1))
        assert primcache.stats().misses == 4
        assert not hasattr(torch.ops.primcache, "banana")
    """)


def test_a_pickle_may_be_the_first_to_import_torch():
    run_python(f"""
        import pickle
        with open({str(DATA / "packed_weight_format_1.pickle")!r}, "rb") as file:
            assert type(pickle.load(file)).__name__ == "PackedWeight"
    """)


def test_importing_after_torch_loads_nothing_and_only_waits_for_transformers():
    run_python(
        """
        import os, sys, torch
        finders, forks = list(sys.meta_path), []
        os.register_at_fork = lambda **hooks: forks.append(hooks)
        import primcache
        assert (sys.meta_path[1:], forks) == (finders, [])
        assert type(sys.meta_path[0]).__module__ == "wrapt.importer"
        loaded = [name for name in sys.modules if "primcache." in name]
        assert loaded == ["primcache._stored", "primcache._transformers", "primcache._version"]
        """,
        PRIMCACHE_CAPACITY="not read yet",
    )


def test_importing_alone_imports_no_torch():
    run_python("""
        import sys, primcache
        primcache.report, primcache.Event
        assert "torch" not in sys.modules
    """)


def test_every_name_loads_without_the_extras():
    finished = run_python(
        """
        import inspect, sys
        sys.modules.update(prometheus_client=None, hypothesis=None, transformers=None)
        import primcache
        assert "primcache.ops.softmax" in sys.modules
        from primcache import *
        inspect.getmembers(primcache), inspect.getmembers(testing)
        for load in (lambda: primcache.metrics, lambda: primcache.testing.strategies):
            try:
                load()
            except ImportError as error:
                print(str(error).partition(": ")[2])
        """,
        EAGER_IMPORT="1",
    )
    assert finished.stdout == "pip install prometheus-client\npip install hypothesis\n"
