"""The RMS norms and group norms that `optimize` takes, and the near misses that it leaves."""

import itertools
import pickle

import pytest
import torch
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import primcache

DTYPES = torch.float32, torch.bfloat16, torch.float16


class Homemade(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-5

    def forward(self, x):
        return self.weight * (x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt())


class Clamped(Homemade):
    def forward(self, x):
        x = x.clamp(-1e4, 1e4)
        return self.weight * (x * (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt())


class EpsilonOutside(Homemade):
    def forward(self, x):
        return self.weight * (x * (x.pow(2).mean(-1, keepdim=True).rsqrt() + self.eps))


class OverChannels(Homemade):
    def forward(self, x):
        return self.weight * (x * (x.pow(2).mean(1, keepdim=True) + self.eps).rsqrt())


class InPlace(Homemade):
    def forward(self, x):
        x *= (x.pow(2).mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.weight * x


class Unscaled(GemmaRMSNorm):
    def _norm(self, x):
        return x


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def operators_in(module, input):
    """Also asserts the result of the module's own class."""
    with torch.no_grad():
        expected = type(module).__mro__[2].forward(module, input)
        with primcache.record() as recording:
            actual = module(input)
    coarsest = max(torch.finfo(it.dtype).eps for it in (input, actual))
    torch.testing.assert_close(actual, expected, rtol=4 * coarsest, atol=1e-6, check_stride=True)
    assert all(event.outcome != "fallback" for event in recording.events)
    return [event.op for event in recording.events]


@pytest.mark.parametrize("cls", [LlamaRMSNorm, GemmaRMSNorm, T5LayerNorm, Olmo2RMSNorm, Homemade])
def test_each_style_keeps_its_result_in_every_pair_of_dtypes(cls):
    for dtype, weight_dtype in itertools.product(DTYPES, DTYPES):
        norm = primcache.optimize(randomised(cls(24)).to(weight_dtype))
        ran = operators_in(norm, torch.randn(2, 5, 3, 24).to(dtype).transpose(1, 2))
        is_usual = dtype == weight_dtype and (
            cls not in (Olmo2RMSNorm, Homemade) or dtype == DTYPES[0]
        )
        if is_usual or cls in (LlamaRMSNorm, GemmaRMSNorm):
            assert ran == ["model_rms_norm"]


@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: nn.RMSNorm(6), "rms_norm"),
        (lambda: nn.RMSNorm((5, 6), eps=0.1, elementwise_affine=False), "rms_norm"),
        (lambda: nn.GroupNorm(2, 4, eps=0.1), "group_norm"),
        (lambda: nn.GroupNorm(4, 4, affine=False), "group_norm"),
        (lambda: GemmaRMSNorm(6), "model_rms_norm"),
    ],
)
def test_a_taken_norm_runs_pickles_and_differentiates(make, op):
    norm, input = randomised(make()), torch.randn(3, 4, 5, 6, requires_grad=True)
    wanted, direction = [input, *norm.parameters()], torch.randn_like(input)
    expected = torch.autograd.grad(norm(input), wanted, direction)
    primcache.optimize(norm)
    torch.testing.assert_close(torch.autograd.grad(norm(input), wanted, direction), expected)
    assert (
        operators_in(norm, input) == operators_in(pickle.loads(pickle.dumps(norm)), input) == [op]
    )
    assert primcache.explain(norm).layers[0].taken
    assert type(primcache.restore(norm)) is type(make())


@pytest.mark.parametrize("cls", [Clamped, EpsilonOutside, OverChannels, InPlace, Unscaled])
def test_near_misses_are_left(cls):
    assert type(primcache.optimize(cls(24))) is cls


def test_changes_after_optimize_are_honoured(monkeypatch):
    norm, input = primcache.optimize(randomised(GemmaRMSNorm(24))), torch.randn(3, 24)
    norm.eps = 2.0
    assert operators_in(norm, input) == ["model_rms_norm"]
    with monkeypatch.context() as patch:
        patch.setattr(GemmaRMSNorm, "_norm", Unscaled._norm)
        assert operators_in(norm, input) == []
    with monkeypatch.context() as patch:
        patch.setitem(vars(norm), "_norm", torch.tanh)
        assert operators_in(norm, input) == []
    norm.weight = nn.Parameter(torch.randn(3, 24))
    assert operators_in(norm, input) == []
