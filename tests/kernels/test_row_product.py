"""Shape-free plans: a bounded set of kernels serves every row count."""

import pytest
import torch
from support.comparison import assert_same_bits
from support.dense import assert_product, by_torch, poisoned_results, weight_for
from support.outcomes import in_onednn
from support.processes import run_python

import primcache
from primcache.models.layers.linear import linear

_SWEEPS = """
    import random, torch, primcache

    primcache.configure(route="onednn", strict=True)
    counts = random.Random(0).sample(range(1, 501), 500)
    inputs = torch.ones(500, 64)
    # The column counts differ, so that no sweep finds another's kernels.
    packed, repeated = primcache.pack(torch.ones(48, 64)), primcache.pack(torch.ones(64, 64))
    for name, function, weight, repeats in [
        ("packed", primcache.linear, packed, 1),
        ("repeated", primcache.linear, repeated, 24),
        ("plain", primcache.linear, torch.ones(80, 64), 1),
        ("matmul", primcache.matmul, torch.ones(64, 96), 1),
    ]:
        print("sweep", name, flush=True)
        before = primcache.stats()
        for rows in counts:
            for _ in range(repeats):
                result = function(inputs[:rows], weight)
            assert result.eq(64).all()
        assert (primcache.stats() - before).bypasses["dynamic"] >= 450 * repeats
"""


@pytest.mark.heavy
def test_500_row_counts_build_at_most_32_kernels():
    sweeps = run_python(_SWEEPS, ONEDNN_VERBOSE="2").stdout.split("sweep ")[1:]
    built = {log.split()[0]: log.count(",create:cache_miss,") for log in sweeps}
    assert len(built) == 4
    assert all(0 < count <= 32 for count in built.values()), built


@pytest.mark.parametrize("form", ["packed", "plain", "matmul"])
@pytest.mark.parametrize("rows", [1, 3, 37, 128, 131, 700, 2500])
def test_a_dynamic_call_gives_the_bits_of_a_cached_one(rows, form):
    input, weight = torch.randn(rows, 100), torch.randn(50, 100)
    name, options = "linear", {"activation": "gelu", "residual": torch.randn(rows, 50)}
    if form == "matmul":
        name, weight, options = "matmul", weight.T.contiguous(), {}
    function, given = getattr(primcache, name), weight_for(form == "packed", weight)
    with in_onednn(3) as recording, poisoned_results():
        with primcache.override(bypass_dynamic="always"):
            dynamic = function(input, given, **options)
        cached = [function(input, given, **options) for _ in range(2)]
    assert [event.outcome for event in recording.events] == ["bypass", "miss", "hit"]
    assert recording.events[0].reason == "dynamic"
    for result in cached:
        assert_same_bits(result, dynamic)
    assert_product(dynamic, name, input, weight, length=100, **options)


@pytest.mark.usefixtures("few_threads")
@pytest.mark.parametrize("fuses", [False, True])
def test_a_models_layer_computes_every_row_of_every_row_count(fuses):
    weight, bias = torch.randint(-8, 9, (50, 100)).float(), torch.arange(50.0)
    parameter = torch.nn.Parameter(weight)
    for rows in (*range(1, 200), 700, 2500):
        input, residual = (torch.randint(-8, 9, (rows, size)).float() for size in (100, 50))
        options = {"activation": "relu", "residual": residual} if fuses else {}
        with torch.no_grad(), in_onednn(), poisoned_results():
            result = linear(input, parameter, bias, **options)
        assert torch.equal(result, by_torch("linear", input, weight, bias, **options)), rows
