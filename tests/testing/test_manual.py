"""The examples of docs/testing.md pass, on the kernels that production runs."""

import asyncio
import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch

import primcache


@pytest.fixture
def examples(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    script = tmp_path / "examples.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    return runpy.run_path(str(script))


def kernels_of(test):
    with primcache.record() as recording:
        asyncio.run(test()) if inspect.iscoroutinefunction(test) else test()
    return {event.impl for event in recording.events}


def test_the_strict_example_runs_productions_kernel(examples):
    production = kernels_of(lambda: primcache.add_(torch.ones(3), torch.ones(3)))
    assert all(name.startswith("primcache:") for name in production)
    assert kernels_of(examples["test_add_in_place"]) == production


@pytest.mark.parametrize("name", ["test_serving_is_warm", "test_the_endpoint_is_warm"])
def test_the_guarded_examples_pass(examples, name):
    assert all(kernels_of(examples[name]))
