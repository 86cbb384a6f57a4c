"""A compiled function means what it means in eager: in gradients, tangents and strides too."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from support.routes import on_default_kernels
from support.small_models import assert_same
from torch import nn
from torch.autograd import forward_ad

import primcache


def compiled(function):
    return torch.compile(function, backend="primcache", fullgraph=True)


def batch_norm(channels, **options):
    norm = nn.BatchNorm2d(channels, **options).eval()
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


class Distilling(nn.Module):
    def __init__(self, function, mode):
        super().__init__()
        self.encoder, self.teacher, self.student = (nn.Linear(8, 8) for _ in range(3))
        self.function, self.mode = function, mode

    def forward(self, input):
        return self.function(self, self.encoder(input))


def teacher_first(m, hidden):
    with m.mode():
        target = m.teacher(hidden.unsqueeze(1))
    return m.student(hidden.unsqueeze(1)) * target.float().clone()


def student_first(m, hidden):
    result = m.student(hidden.unsqueeze(1))
    with m.mode():
        view = hidden.unsqueeze(1)
    return result * m.teacher(view)


def folded_in_the_mode(m, hidden):
    with m.mode():
        rows = hidden.view(-1, 8)
    return torch.addmm(m.student.bias, rows, m.student.weight).view(2, 3, 8)


def activated_in_the_mode(m, hidden):
    product = m.student(hidden)
    with m.mode():
        active = product.relu()
    return active * hidden


def one_projection_in_the_mode(m, hidden):
    with m.mode():
        key = m.teacher(hidden)
    return F.scaled_dot_product_attention(m.student(hidden), key.float(), hidden)


@pytest.mark.parametrize("mode", [torch.no_grad, contextlib.nullcontext])
@pytest.mark.parametrize(
    "function",
    [
        teacher_first,
        student_first,
        folded_in_the_mode,
        activated_in_the_mode,
        one_projection_in_the_mode,
    ],
)
def test_each_node_keeps_its_own_gradient_mode(function, mode):
    eager, input = Distilling(function, mode), torch.randn(2, 3, 8)
    model = copy.deepcopy(eager)
    expected = eager(input)
    with on_default_kernels():
        actual = compiled(model)(input)
    assert_same(actual, expected)
    expected.square().sum().backward()
    actual.square().sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), eager.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad)


def tangent_of(function):
    def differentiate(primal, tangent):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(primal, tangent))).tangent

    return differentiate


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("prepare", [lambda it: it, primcache.optimize], ids=["plain", "optimised"])
def test_forward_mode_opened_inside_gives_the_tangent(prepare, gradients):
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 8)
    model = nn.Sequential(*layers, nn.GELU(), nn.Linear(8, 3)).eval()
    inputs = torch.randn(3, 2, 6, 6), torch.randn(3, 2, 6, 6)
    with torch.set_grad_enabled(gradients):
        expected = tangent_of(model)(*inputs)
        assert_same(compiled(tangent_of(prepare(model)))(*inputs), expected)
    with torch.no_grad(), on_default_kernels(linears=2):  # the level is closed again
        primcache.optimize(model)(inputs[0])


def test_forward_mode_opened_outside_reaches_an_operand_that_would_be_folded():
    conv, norm, input = nn.Conv2d(2, 4, 3), batch_norm(4), torch.randn(3, 2, 6, 6)

    def scaled_by(scale):
        return F.batch_norm(conv(input), norm.running_mean, norm.running_var, scale, norm.bias)

    inputs = torch.randn(4), torch.randn(4)
    with torch.no_grad():
        assert_same(tangent_of(compiled(scaled_by))(*inputs), tangent_of(scaled_by)(*inputs))


@pytest.mark.parametrize("backend", ["primcache", "eager"])
def test_forward_mode_opened_inside_reaches_primcaches_own_functions(backend):
    weight, inputs = torch.randn(4, 8), (torch.randn(3, 8), torch.randn(3, 8))
    ours = tangent_of(lambda x: primcache.gelu(primcache.linear(x, weight)))
    expected = tangent_of(lambda x: F.gelu(F.linear(x, weight)))(*inputs)
    assert_same(torch.compile(ours, backend=backend, fullgraph=True)(*inputs), expected)


def one_channel():
    return nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 1, 3, 1, 1)


def one_position():
    return nn.Conv2d(3, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 4, 6)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("last", [nn.Identity, nn.ReLU, lambda: nn.MaxPool2d(1)])
@pytest.mark.parametrize("chain", [one_channel, one_position])
def test_images_that_are_dense_in_both_orders_get_eagers_strides(chain, last, layout):
    layers = chain()
    body, head = (
        nn.Sequential(*layers, last()),
        nn.ConvTranspose2d(layers[-1].out_channels, 3, 2, 2),
    )

    def function(input):
        narrow = body(input)
        wide = head(narrow)
        return narrow, wide, wide.view(2, -1) if layout is torch.contiguous_format else wide

    input = torch.randn(2, 3, 6, 6).contiguous(memory_format=layout)
    with torch.no_grad(), on_default_kernels():
        results = compiled(function)(input)
        for actual, expected in zip(results, function(input), strict=True):
            assert_same(actual, expected)
            assert actual.stride() == expected.stride()


@pytest.mark.parametrize(
    "shapes",
    [[(1, 32), (1,), ()], [(1,)] * 3, [(32,), (32,), (1,)], [(5, 32)] * 3, [(32,), None, (32,)]],
    ids=str,
)
def test_projections_of_one_input_take_any_bias(shapes):
    weights = [nn.Parameter(torch.randn(32, 16) / 4) for _ in shapes]
    biases = [None if shape is None else nn.Parameter(torch.randn(shape)) for shape in shapes]

    def attend(input):
        parts = [F.linear(input, *layer) for layer in zip(weights, biases, strict=True)]
        return F.scaled_dot_product_attention(*[it.view(5, 4, 8).transpose(0, 1) for it in parts])

    input = torch.randn(5, 16)
    with torch.no_grad(), primcache.record() as recording:
        assert_same(compiled(attend)(input), attend(input))
    assert {event.op for event in recording.events} == {"linear", "attention"}
