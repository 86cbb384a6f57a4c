"""Packed weights are never stale, through either entry point."""

import copy
import gc

import pytest
import torch
from support import small_models
from support.small_models import assert_same
from support.weights import packed_bytes, randomised, with_packed_weights
from torch import nn

import primcache
from primcache.models.weights import registry

MODELS = {
    "linear": (small_models.mlp, lambda: torch.randn(5, 24)),
    "folded": (small_models.Residual, lambda: torch.randn(2, 8, 6, 6)),
}


def first_layer(model):
    return next(module for module in model.modules() if hasattr(module, "weight"))


def step(optimizer, **options):
    def change(model, input):
        with torch.enable_grad():
            model(input).square().sum().backward()
        optimizer(model.parameters(), lr=0.05, **options).step()

    return change


def load(**options):
    def change(model, _):
        state = {name: value * 2 for name, value in model.state_dict().items()}
        model.load_state_dict(state, **options)

    return change


def load_by_swapping(model, input):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        load()(model, input)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def replace_parameter(model, _):
    layer = first_layer(model)
    layer.weight = nn.Parameter(layer.weight.data.neg_())


def replace_data(model, _):
    first_layer(model).weight.data = -first_layer(model).weight.data


def write_unseen_and_refresh(model, _):
    first_layer(model).weight.detach().numpy()[...] *= -1
    primcache.refresh(model)


CHANGES = {
    "in place": lambda model, _: first_layer(model).weight.neg_(),
    "load_state_dict": load(),
    "assign": load(assign=True),
    "sgd": step(torch.optim.SGD),
    "fused sgd": step(torch.optim.SGD, fused=True),
    "fused adamw": step(torch.optim.AdamW, fused=True),
    "replaced parameter": replace_parameter,
    "replaced data": replace_data,
    "dtype and back": lambda model, _: model.bfloat16().float(),
    "refresh": write_unseen_and_refresh,
}


def assert_follows(accelerate, model, input, change):
    fast = accelerate(randomised(model))
    with torch.no_grad():
        before = fast(input)
        assert packed_bytes(model)
        change(model, input)
        with with_packed_weights():
            after = fast(input)
        assert_same(after, primcache.restore(copy.deepcopy(model))(input))
    assert (after - before).abs().max() > 1e-4 * before.abs().max()
    assert packed_bytes(model)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", MODELS)
def test_follows_each_change(accelerate, kind, change):
    make, make_input = MODELS[kind]
    assert_follows(accelerate, make(), make_input(), CHANGES[change])


def test_follows_swapped_tensors():
    assert_follows(primcache.optimize, small_models.mlp(), torch.randn(5, 24), load_by_swapping)


def test_follows_new_batch_norm_statistics(accelerate):
    def update_statistics(model, input):
        model.train()(input * 3 + 1)
        model.eval()

    assert_follows(accelerate, small_models.Residual(), torch.randn(2, 8, 6, 6), update_statistics)


def test_follows_the_bias_of_a_projection(compile_model):
    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = small_models.bert()

        def forward(self, tokens):
            return self.bert(tokens)[0]

    def change(model, _):
        model.bert.encoder.layer[0].attention.self.value.bias.add_(torch.randn(32))

    assert_follows(compile_model, Hidden(), torch.randint(99, (1, 6)), change)


@pytest.mark.parametrize("kind", MODELS)
def test_two_instances_keep_their_own_weights(accelerate, kind):
    make, make_input = MODELS[kind]
    models, input = [make(), make()], make_input()
    with torch.no_grad():
        expected = [model(input) for model in models]
        fast = [accelerate(model) for model in models]
        for index in (0, 1, 0, 1):
            assert_same(fast[index](input), expected[index])


def test_weights_made_under_inference_mode_are_packed_and_followed(accelerate):
    with torch.inference_mode():
        model, input = small_models.mlp(), torch.randn(5, 24)
        fast = accelerate(model)
        fast(input)
        model[3].weight.zero_()
        with with_packed_weights():
            assert_same(fast(input), model[3].bias.expand(5, 8))
    assert packed_bytes(model)


@pytest.mark.parametrize("kind", MODELS)
def test_gradients_match_eager(accelerate, kind):
    make, make_input = MODELS[kind]
    model, input = make(), make_input().requires_grad_()
    expected = torch.autograd.grad(model(input).square().sum(), [input, *model.parameters()])
    fast = accelerate(model)
    with torch.no_grad():
        fast(input)
    with primcache.override(strict=True), primcache.record() as recording:
        actual = torch.autograd.grad(fast(input).square().sum(), [input, *model.parameters()])
    assert len(recording.events) >= 2
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine, theirs)


def test_one_packed_copy_that_dies_with_the_model():
    gc.collect()
    entries = len(registry._entries)
    model = primcache.optimize(nn.Linear(256, 512))
    with torch.no_grad():
        for rows in (1, 7, 300, 64):
            with with_packed_weights():
                model(torch.randn(rows, 256))
            assert 1 <= packed_bytes(model) / model.weight.nbytes < 1.1
    del model
    assert len(registry._entries) == entries
