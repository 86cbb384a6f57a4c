"""Real programs under ``primcache run``: torch's oneDNN, and primcache with its own."""

import json
import sys

import pytest
from support.verbose_commands import primcache
from support.verbose_logs import kinds, only

# torch keeps smaller convolutions away from oneDNN.
TORCH = """
import torch
weight = torch.ones(16, 16, 3, 3)
def convolve(widths):
    for width in widths:
        torch.nn.functional.conv2d(torch.ones(2, 16, 32, width), weight)
"""
PRIMCACHE = """
import primcache, torch
def softmax(lengths):
    for length in lengths:
        primcache.softmax(torch.ones(4, length, 64))
"""


def run(folder, code, **env):
    output = folder / "report.json"
    command = [sys.executable, "-c", f"{code}\nprint('done')"]
    done = primcache("run", "--format", "json", "--output", output, "--", *command, env=env)
    assert (done.returncode, done.stdout) == (0, b"done\n"), done.stderr
    figures = json.loads(output.read_text())
    assert figures["unreadable_lines"] == 0
    return figures


def test_torch_convolutions_of_changing_width(tmp_path):
    finding = only(run(tmp_path, TORCH + "convolve(range(40, 70))"), "dynamic-shape")
    assert finding["primitive"] == "convolution"
    assert finding["dimensions"] == [{"name": "width", "min": 40, "max": 69, "distinct": 30}]


@pytest.mark.heavy
def test_torch_stops_thrashing_at_the_advised_capacity(tmp_path):
    code = TORCH + "convolve(list(range(40, 52)) * 4)"
    finding = only(run(tmp_path, code, ONEDNN_PRIMITIVE_CACHE_CAPACITY="8"), "thrashing")
    again = run(tmp_path, code, **{finding["setting"]: str(finding["advised_capacity"])})
    assert "thrashing" not in kinds(again)
    assert again["onednn"]["repeated_misses"] == 0


def test_following_the_advice_ends_reorders(tmp_path):
    serve = """
with torch.no_grad():
    for _ in range(40):
        layer(image)
"""
    before = """
import torch
layer, image = torch.nn.Conv2d(32, 16, 3), torch.ones(2, 32, 32, 32)
"""
    advised = """
import primcache
layer = primcache.optimize(layer.to(memory_format=torch.channels_last))
image = image.to(memory_format=torch.channels_last)
"""
    expected = {"weight-reorders", "reorders"}
    assert set(kinds(run(tmp_path, before + serve))) >= expected
    assert not set(kinds(run(tmp_path, before + advised + serve))) & expected


@pytest.mark.heavy
def test_packing_ends_the_weight_reorders_under_primcache(tmp_path):
    serve = "for _ in range(9): primcache.conv2d(torch.ones(1, 32, 8, 8), weight)"
    before = PRIMCACHE + "weight = torch.ones(32, 32, 3, 3)\n"
    assert "primcache.pack" in only(run(tmp_path, before + serve), "weight-reorders")["advice"]
    advised = "weight = primcache.pack(weight)\n"
    assert "weight-reorders" not in kinds(run(tmp_path, before + advised + serve))


def test_forked_torch_workers_do_not_thrash(tmp_path):
    code = """
import multiprocessing
torch.set_num_threads(1)
fork = multiprocessing.get_context("fork")
workers = [fork.Process(target=convolve, args=([40, 41, 42] * 9,)) for _ in range(3)]
for worker in workers: worker.start()
for worker in workers: worker.join()
"""
    figures = run(tmp_path, TORCH + code)
    assert (figures["onednn"]["processes"], figures["onednn"]["repeated_misses"]) == (3, 0)
    assert not {"thrashing", "dynamic-shape"} & set(kinds(figures))


def test_primcache_at_changing_lengths_beside_torch(tmp_path):
    code = TORCH + PRIMCACHE + "softmax(range(10, 50)); convolve([40] * 9)"
    figures = run(tmp_path, code, PRIMCACHE_ROUTE="onednn")
    assert [cache["layer"] for cache in figures["caches"]] == ["primcache", "onednn", "onednn"]
    finding = only(figures, "dynamic-shape")
    assert (finding["layer"], finding["primitive"]) == ("primcache", "softmax")
    assert "input dim 1 from 10 to 49" in finding["summary"]
    assert finding["sites"][0].startswith("<string>:")


def test_nobody_is_told_to_pad_for_a_kernel_that_builds_nothing(tmp_path):
    finding = only(run(tmp_path, PRIMCACHE + "softmax(range(10, 90))"), "dynamic-shape")
    assert finding["advice"].startswith("Leave it")
    assert "build" not in finding["summary"]


@pytest.mark.heavy
def test_both_of_primcaches_caches_stop_thrashing_at_the_advised_capacities(tmp_path):
    code = PRIMCACHE + "primcache.configure(route='onednn'); softmax(list(range(10, 22)) * 4)"
    small = {"PRIMCACHE_CAPACITY": "4", "PRIMCACHE_ONEDNN_CAPACITY": "4"}
    figures = run(tmp_path, code, PRIMCACHE_BYPASS_DYNAMIC="never", **small)
    thrashing = [finding for finding in figures["findings"] if finding["kind"] == "thrashing"]
    advised = {finding["setting"]: str(finding["advised_capacity"]) for finding in thrashing}
    assert advised.keys() == small.keys()
    again = run(tmp_path, code, PRIMCACHE_BYPASS_DYNAMIC="never", **advised)
    assert "thrashing" not in kinds(again)
    assert (again["primcache"]["misses"], again["primcache"]["hits"]) == (12, 36)
