"""Programs: the parts of a compiled graph that cross into the native layer once."""

import copy
import gc
import weakref

import pytest
import torch
from support import small_models
from support.comparison import assert_same_bits
from support.small_models import assert_same
from torch import nn

from primcache.models.backend import compile_graph


def padded_tokens(length):
    mask = torch.ones(2, length).long()
    mask[1, length // 2 :] = 0
    return torch.randint(99, (2, length)), mask


@pytest.mark.parametrize(
    ("make", "make_inputs", "calls"),
    [
        (small_models.bert, padded_tokens, [1, 2 * 9 + 1]),
        (small_models.resnet, lambda size: [torch.randn(2, 3, size + 40, size + 51)], [14]),
    ],
)
def test_a_models_layers_take_one_crossing(compile_model, crossings, make, make_inputs, calls):
    model = make()
    compiled = compile_model(model)
    for size in (7, 12, 7):
        inputs = make_inputs(size)
        with torch.inference_mode():
            actual = compiled(*inputs)[0]
            assert_same(actual, model(*inputs)[0])
            with torch.profiler.profile():  # which gets a span for each call, node by node
                assert_same_bits(compiled(*inputs)[0], actual)
    assert crossings == calls * 3


class Twice(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.function = function

    def forward(self, input):
        return self.function(self.first, self.second, input)


def written_between(first, second, x):
    hidden = first(x)
    x.mul_(2)
    return second(hidden), first(x)


def written_through_a_view(first, second, x):
    hidden = first(x)
    flat = hidden.view(-1)
    result = second(flat.view(-1, 6))
    flat.add_(1)
    return hidden, result


def reshaped_in_place(first, second, x):
    hidden = first(x)
    alike = hidden.view(6, 6)
    result = second(alike)
    return hidden, alike.unsqueeze_(0), result


def split_with_a_part_left_over(first, second, x):
    top, bottom = first(x).chunk(2)
    return second(top), bottom


@pytest.mark.parametrize(
    ("function", "expected_crossings"),
    [
        (written_between, [1, 2]),
        (written_through_a_view, [2]),
        (reshaped_in_place, [1]),
        (split_with_a_part_left_over, [2]),
        (lambda first, second, x: (second(torch.cat([first.weight, first(x)])),), [3]),
        (lambda first, second, x: (first(x), second(x.sigmoid()).T), [3]),
        (lambda first, second, x: (second((hidden := first(x)).view(2, 3, 6)), hidden[1:]), [2]),
        (lambda first, second, x: (second(first(x).transpose(0, 1)),), [2]),
        (lambda first, second, x: (second(first(x).transpose(0, 1).contiguous()),), [2]),
        (lambda first, second, x: (second(first(first.weight)),), [2]),
        (lambda first, second, x: (nn.functional.linear(second(x), first(x)),), [2]),
    ],
)
def test_results_and_writes_are_eagers(compile_model, crossings, function, expected_crossings):
    model, input = Twice(function), torch.randn(6, 6)
    ours, eagers = input.clone(), input.clone()
    with torch.no_grad():
        pairs = zip(compile_model(model)(ours), model(eagers), strict=True)
    for actual, expected in [*pairs, (ours, eagers)]:
        assert_same(actual, expected)
        assert actual.stride() == expected.stride()
    assert crossings == expected_crossings


def test_a_program_keeps_no_weight_alive(compile_model, crossings):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    with torch.no_grad():
        compile_model(model)(torch.randn(4, 6))
    assert crossings == [2]
    storage = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_a_changed_float_is_noticed(compile_model):
    model, input = small_models.mlp(), torch.randn(5, 24)
    compiled = compile_model(model)
    for eps in (1e-5, 0.5):
        model[2].eps = eps
        with torch.no_grad():
            assert_same(compiled(input), model(input))


def test_a_copy_of_the_graph_gets_the_floats_that_were_dropped(crossings):
    def copying(module, inputs):
        return compile_graph(copy.deepcopy(module), inputs)

    model, input = small_models.mlp(), torch.randn(5, 24)
    with torch.no_grad():
        assert_same(torch.compile(model, backend=copying, dynamic=True)(input), model(input))
    assert crossings == [3]
