"""The checker turned on primcache: whole models, in inference and training."""

import pytest
import torch
from support import model_families
from support.faults import broken_rules, scaled, with_gradient, with_output
from torch import nn

import primcache
from primcache import accuracy
from primcache.models.backend import compile_graph

TOLERANCES: list[accuracy.Tolerance] = []
"""The project's own overrides. An entry that a check doesn't need fails its test."""

FAMILIES = ["albert", "deberta_v2", "mobilenet_v2", "levit"]
PRODUCTS = nn.Linear | nn.Conv1d | nn.Conv2d

each_precision = pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["f32", "bf16"])
each_mode = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


@pytest.fixture(scope="module", params=FAMILIES)
def case(request):
    torch.manual_seed(0)
    return getattr(model_families, request.param)()


def product_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, PRODUCTS)]


def assert_passes(result):
    assert (result.status, result.method) == ("pass", "fp64"), str(result)
    assert not result.unneeded_tolerances


@each_precision
@each_mode
def test_optimize_passes(case, training, autocast):
    result = accuracy.check(*case, training=training, autocast=autocast, tolerances=TOLERANCES)
    assert_passes(result)
    products = len(product_names(case[0]))
    assert result.onednn_calls >= products
    assert not result.fallbacks

    # The pass means something only where the error allowed is well below the values themselves.
    shares = {
        each.name: each.figures["rms_allowed"] / max(each.figures["golden_rms"], 1e-30)
        for each in result.comparisons
        if each.figures
    }
    assert shares["output.logits"] < (0.25 if autocast else 1e-4)
    if training:
        weights = [shares.get(f"{name}.weight.grad", 0) for name in product_names(case[0])]
        assert max(weights) < (0.9 if autocast else 0.05)


@pytest.mark.heavy
def test_the_compile_backend_passes(case):
    torch.compiler.reset()
    result = accuracy.check(
        *case,
        lambda model: torch.compile(model, backend=compile_graph, dynamic=False),
        tolerances=TOLERANCES,
    )
    assert_passes(result)
    # Query, key and value may become one product.
    assert result.onednn_calls >= len(product_names(case[0])) // 2


@pytest.mark.heavy
@each_precision
def test_a_fault_in_the_first_layer_would_be_seen(case, autocast):
    first = product_names(case[0])[0]
    fault = with_output(scaled(-1 if autocast else 1.01), first)
    result = accuracy.check(*case, lambda m: fault(primcache.optimize(m)), autocast=autocast)
    assert "output.logits" in broken_rules(result)
    assert result.first_module == first


def test_one_wrong_gradient_in_a_transformer_would_be_seen():
    name = "albert.encoder.embedding_hidden_mapping_in.weight"
    fault = with_gradient(scaled(1.001), name)
    result = accuracy.check(*model_families.albert(), lambda m: fault(primcache.optimize(m)), True)
    assert broken_rules(result) == {f"{name}.grad": "rms"}
