import pytest
import torch
from support.faults import Computes, perceptron, scaled, with_gradient, with_output
from torch import nn

from primcache import accuracy


def two_blocks():
    model = nn.Sequential(perceptron(), nn.Linear(32, 16), nn.ReLU(inplace=True), perceptron())
    return model, (torch.randn(8, 16),)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("module", ["0.0", "0", "1", "3.1", ""])
def test_the_first_wrong_module_is_named(module, training):
    result = accuracy.check(*two_blocks(), with_output(scaled(1.01), module), training)
    assert result.first_module == (module or "(model)")
    assert f"went wrong: {result.first_module}" in str(result)


def test_a_replaced_module_is_named():
    def candidate(model):
        model[3][1] = nn.GELU(approximate="tanh")
        return model

    assert accuracy.check(*two_blocks(), candidate).first_module == "3.1"


def test_a_module_that_does_its_successors_work_is_not_blamed():
    def fused_then_wrong(model):
        model[0][0], model[0][1] = nn.Sequential(model[0][0], nn.GELU()), nn.Identity()
        return with_output(scaled(1.01), "1")(model)

    assert accuracy.check(*two_blocks(), fused_then_wrong).first_module == "1"


def test_a_module_is_found_without_float64_too():
    model = nn.Sequential(Computes(torch.Tensor.float), perceptron())
    result = accuracy.check(model, (torch.randn(8, 16),), with_output(scaled(-1), "1.3"))
    assert (result.method, result.first_module) == ("cosine", "1.3")


def test_a_wrong_gradient_blames_no_output():
    result = accuracy.check(*two_blocks(), with_gradient(scaled(1.01), "1.bias"), training=True)
    assert result.first_module is None
    assert "the first wrong gradient is in 1." in str(result)


def test_modules_that_the_candidate_never_calls_are_counted():
    result = accuracy.check(perceptron(), (torch.randn(8, 16),), lambda _: lambda x: x.repeat(1, 2))
    assert result.first_module == "(model)"
    assert "the outputs of 5 modules could not be seen" in str(result)


def test_a_module_is_found_inside_a_compiled_graph():
    def wrong_gelu(graph_module, example_inputs):
        for node in graph_module.graph.find_nodes(op="call_function", target=nn.functional.gelu):
            node.kwargs = {"approximate": "tanh"}
        graph_module.recompile()
        return graph_module.forward

    torch.compiler.reset()
    result = accuracy.check(*two_blocks(), lambda model: torch.compile(model, backend=wrong_gelu))
    assert result.first_module == "0.1", str(result)
