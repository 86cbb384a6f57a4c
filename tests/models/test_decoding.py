"""Products of a single row, in models that are wide enough for threads to share them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support.comparison import assert_same_bits
from support.outcomes import in_onednn
from support.routes import on_default_kernels
from support.small_models import assert_same, randomised
from torch import nn

import primcache
from primcache.pytorch import program_steps


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 700), nn.Linear(700, 512)

    def forward(self, input):
        return self.down(self.up(input).relu()) + input


@pytest.mark.parametrize("entry", ["optimize", "backend"])
def test_either_route_decodes_eagers_tokens(entry):
    tokens = {"vocab_size": 999, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(n_embd=512, n_layer=1, n_head=4, **tokens)
    model = randomised(transformers.GPT2LMHeadModel(config)).eval()
    prompt = torch.randint(1, 999, (1, 5))

    def decode():
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(prompt, max_new_tokens=4, **options)

    expected = decode()
    if entry == "optimize":
        primcache.optimize(model)
    else:
        model.forward = torch.compile(model.forward, backend="primcache", dynamic=True)
    for route in (
        on_default_kernels(linears=4 * 5),
        in_onednn(4 * 9),
        on_default_kernels(linears=4 * 5),
    ):
        with route:
            actual = decode()
        assert torch.equal(actual.sequences, expected.sequences)
        assert_same(torch.cat(actual.logits), torch.cat(expected.logits))


@torch.no_grad()
def test_new_weights_and_nan_get_through(accelerate):
    model, other, input = Block(), Block(), torch.randn(1, 512)
    fast = accelerate(model)
    fast(input)
    for bias in (1.0, torch.nan):
        other.up.bias[7] = bias
        model.load_state_dict(other.state_dict())
        with on_default_kernels(linears=2):
            assert_same(fast(input), other(input))


def test_four_threads_get_the_bits_of_one(accelerate):
    serve, inputs = torch.no_grad()(accelerate(Block())), torch.randn(100, 1, 512).unbind()
    expected = [serve(input) for input in inputs]
    with on_default_kernels(linears=200), ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(serve, inputs), expected, strict=True):
            assert_same_bits(actual, wanted)


def test_a_forked_worker_decodes_after_its_parent():
    model, inputs = primcache.optimize(Block()), torch.randn(3, 1, 512).unbind()

    def serve(input):
        with torch.no_grad(), on_default_kernels(linears=2):
            return model(input)

    expected = [serve(input) for input in inputs]
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    loader = torch.utils.data.DataLoader(inputs, batch_size=None, collate_fn=serve, **options)
    for actual, wanted in zip(loader, expected, strict=True):
        assert_same(actual, wanted)


@torch.no_grad()
def test_a_route_that_changes_during_a_first_call_leaves_no_trace(compile_model, monkeypatch):
    compiled, input, bind = compile_model(Block()), torch.randn(1, 512), program_steps.bind

    def as_if_by_another_thread(*arguments):
        primcache.configure(route="fastest")
        return bind(*arguments)

    primcache.configure(route="onednn")
    monkeypatch.setattr(program_steps, "bind", as_if_by_another_thread)
    compiled(input)
    with in_onednn(2):
        compiled(input)
