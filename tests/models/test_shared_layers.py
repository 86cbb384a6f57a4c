"""A weight that has several partners in a compiled model is packed once with each."""

import pytest
import torch
from support.routes import on_default_kernels
from support.small_models import assert_same, randomised
from torch import nn


def batch_norm(channels, **options):
    return randomised(nn.BatchNorm2d(channels, **options)).eval()


def assert_packs_only_at_first(functions, input):
    fast = [torch.compile(function, backend="primcache", fullgraph=True) for function in functions]
    for is_first in (True, False):
        with torch.no_grad(), on_default_kernels() as recording:
            for ours, function in zip(fast, functions, strict=True):
                assert_same(ours(input), function(input))
        assert any(event.pack_ms for event in recording.events) == is_first


@pytest.mark.parametrize("affine", [True, False])
def test_a_convolution_before_two_norms_is_packed_once_for_each(affine):
    conv, first, second = nn.Conv2d(4, 8, 3), *(batch_norm(8, affine=affine) for _ in range(2))
    both = [lambda x: first(conv(x)) * second(conv(x))]
    assert_packs_only_at_first(both, torch.randn(2, 4, 6, 6))


def test_a_norm_after_two_convolutions_is_packed_once_for_each():
    first, second, norm = nn.Conv2d(4, 8, 3), nn.Conv2d(4, 8, 3), batch_norm(8)
    both = [lambda x: norm(first(x)) * norm(second(x))]
    assert_packs_only_at_first(both, torch.randn(2, 4, 6, 6))


def test_a_convolution_with_another_norm_in_each_graph_is_packed_once_for_each():
    conv, first, second = nn.Conv2d(4, 8, 3), batch_norm(8), batch_norm(8)
    each = [lambda x: first(conv(x)), lambda x: second(conv(x))]
    assert_packs_only_at_first(each, torch.randn(2, 4, 6, 6))
