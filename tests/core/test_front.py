"""The native route: known signatures, and those that it resizes without asking Python."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_same_bits
from support.outcomes import in_onednn, in_our_kernel
from support.pointwise import BINARY, NAMES, plain_call

import primcache
from primcache.core import native
from primcache.core.binding import Binding
from primcache.core.cache import plans
from primcache.testing.strategies import overlapping_views, shapes, tensors

settings = st.fixed_dictionaries(
    {
        "route": st.sampled_from(["fastest", "onednn"]),
        "bypass_inplace": st.sampled_from(["calls", "calls", "ops", "never"]),
        "bypass_dynamic": st.sampled_from(["auto", "auto", "always"]),
    }
)


@contextmanager
def without_learning():
    """Fails if Python works out a signature during the block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Binding, "__init__", lambda _, signature: pytest.fail(f"new: {signature}"))
        yield


def second_call(function, views, other, recorded):
    """What a repeated call gives, leaves in the buffer, and counts."""
    primcache.clear()
    for knows in (nullcontext, without_learning):
        buffer = views.buffer.clone()
        first, second = (
            buffer.as_strided(view.shape, view.stride(), view.storage_offset())
            for view in views.views
        )
        rest = {"none": (), "view": (second,), "apart": (second.clone(),), "number": (2.5,)}[other]
        before = primcache.stats()
        with primcache.record() if recorded else nullcontext(), knows():
            result = function(first, *rest)
    counted = primcache.stats() - before
    facts = result is first, result.stride(), first._version > 0
    return (
        result,
        buffer,
        (facts, counted.hits, counted.misses, counted.bypasses, counted.fallbacks),
    )


@pytest.mark.parametrize("name", NAMES)
@given(st.data(), overlapping_views(shapes(max_rank=3), special=True), st.booleans(), settings)
def test_a_recording_changes_neither_route_nor_bits_nor_outcome(
    name, data, views, inplace, changes
):
    others = ["view", "apart", *["number"] * (name not in ("maximum", "minimum"))]
    other = data.draw(st.sampled_from(others)) if name in BINARY else "none"
    function = getattr(primcache, name + "_" * inplace)
    with primcache.override(**changes):
        plain, seen = (second_call(function, views, other, recorded) for recorded in (False, True))
    assert_same_bits(plain[0], seen[0])
    assert_same_bits(plain[1], seen[1])
    assert plain[2] == seen[2]


@st.composite
def layouts(draw, rank, may_broadcast):
    """A function from a shape to a tensor, which is laid out alike for every shape."""
    order = draw(st.permutations(range(rank)))
    gaps = draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=rank, max_size=rank))
    kinds = st.sampled_from(["full"] * 3 + ["one", "expanded"] * may_broadcast)
    kinds = draw(st.lists(kinds, min_size=rank, max_size=rank))

    def make(shape):
        own = [size if kind == "full" else 1 for size, kind in zip(shape, kinds, strict=True)]
        room = torch.empty_permuted([a + b for a, b in zip(own, gaps, strict=True)], order)
        tensor = room.normal_()[tuple(map(slice, own))]
        return tensor.expand([1 if k == "one" else n for n, k in zip(shape, kinds, strict=True)])

    return make


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "relu", "gelu", "sub", "maximum"])
@given(st.data(), st.integers(0, 4), st.sampled_from(["new", "in place", "out"]))
def test_a_resized_signature_is_what_python_would_have_worked_out(name, data, rank, form):
    makers = [data.draw(layouts(rank, may_broadcast)) for may_broadcast in (False, True, False)]
    sides = st.tuples(*[st.sampled_from([1, 2, 3, 5, 9, 17])] * rank)
    dim = data.draw(st.integers(0, max(rank - 1, 0)))

    def observe(shape):
        torch.manual_seed(0)
        first, second, out = (make(shape) for make in makers)
        call = plain_call(name, first, second)
        call.keywords.update({"dim": dim, "mask": second} if "softmax" in name else {})
        with primcache.record() as recording:
            result = (
                call.run("_")
                if form == "in place"
                else call.run(out=out)
                if form == "out"
                else call.run()
            )
        (event,) = recording.events
        strides = [stride for stride, size in zip(result.stride(), shape, strict=True) if size > 1]
        return result, (strides, event.impl, event.key, event.operands)

    drawn = data.draw(st.lists(sides, min_size=2, max_size=6))
    with primcache.override(bypass_dynamic="always"):
        primcache.clear()
        resized = [observe(shape) for shape in drawn]
        for shape, (result, facts) in zip(drawn, resized, strict=True):
            primcache.clear()
            learnt, learnt_facts = observe(shape)
            assert_same_bits(result, learnt)
            assert facts == learnt_facts


@pytest.mark.parametrize("name", ["softmax", "softmax_", "relu", "relu_", "add", "maximum_"])
def test_a_new_shape_of_a_dynamic_family_needs_no_python(name):
    def run(length):
        call = plain_call(name.rstrip("_"), torch.randn(3, length), torch.randn(length))
        answer = call.answer()
        answer.check(call.in_place() if name.endswith("_") else call.run())

    for length in range(2, 40):
        run(length)
    before = primcache.stats()
    with without_learning():
        for length in range(40, 3000, 7):
            run(length)
    counted = primcache.stats() - before
    assert counted.bypasses == {"inplace" if name.endswith("_") else "dynamic": counted.calls}
    assert counted.create_seconds == 0


def test_a_resized_call_still_refuses_what_it_must():
    with in_our_kernel("pointwise", 2):
        primcache.add(torch.ones(3, 4), torch.ones(4))
        primcache.relu(torch.ones(3, 4), out=torch.ones(3, 5)[:, :4])
    with pytest.raises(RuntimeError, match="must match"):
        primcache.add(torch.ones(3, 5), torch.ones(6))
    for out in (torch.ones(3, 7)[:, :6], torch.ones(20).as_strided((3, 5), (4, 1))):
        with pytest.raises(primcache.InplaceError):
            primcache.relu(torch.zeros(3, 5), out=out)
        assert out.eq(1).all()


def test_both_routes_give_the_same_outcomes():
    lengths = [*range(2, 60), 5, 5, 50, 50, 59, 70, 70, 3, 70]
    seen = []
    for route in ("fastest", "onednn"):
        primcache.clear()
        primcache.configure(capacity=20, route=route)
        with primcache.record() as recording:
            for length in lengths:
                primcache.softmax_(primcache.softmax(torch.randn(2, length)))
        seen.append([(e.outcome, e.reason, e.detail, e.evictions) for e in recording.events])
    assert seen[0] == seen[1]
    assert {reason for _, reason, *_ in seen[0]} >= {None, "dynamic", "inplace", "evicted"}


def test_forgetting_signatures_changes_no_outcome():
    x = torch.randn(3, 8)
    with primcache.record() as recording:
        for _ in range(2):
            primcache.softmax(x)
            plans.forget_signatures()
    assert [event.outcome for event in recording.events] == ["miss", "hit"]


@pytest.mark.parametrize("route", ["fastest", "onednn"])
def test_a_rank_beyond_the_kernels_loops_and_the_signatures_room(route):
    x = torch.randn(3, *[1] * 60, 4)
    with primcache.override(route=route), primcache.record() as recording:
        for _ in range(2):
            assert torch.equal(primcache.add(x, x), x + x)
    assert [event.outcome for event in recording.events] == ["miss", "hit"]


def test_a_kernel_that_onednn_chooses_but_cannot_build_is_a_fallback(monkeypatch):
    class Refusing:
        def __getattr__(self, name):
            return (
                (lambda _: real.PC_UNIMPLEMENTED)
                if name == "pc_kernel_compile"
                else getattr(real, name)
            )

    real, x = native.lib, torch.randn(3, 977)
    monkeypatch.setattr(native, "lib", Refusing())
    with primcache.override(route="onednn"), primcache.record() as recording:
        assert torch.equal(primcache.softmax(x), x.softmax(-1))
    assert [(event.outcome, event.reason) for event in recording.events] == [
        ("fallback", "unimplemented")
    ]


@pytest.mark.parametrize("strict", [False, True])
def test_a_known_call_still_refuses_what_it_must(strict):
    def write(tensor):
        with primcache.override(strict=strict):
            return primcache.exp_(tensor)

    write(torch.zeros(3))
    with torch.inference_mode():
        frozen = torch.zeros(3)
    for tensor in (frozen, torch.zeros(3, requires_grad=True)):
        with pytest.raises(primcache.InplaceError):
            write(tensor)
        assert not tensor.any()
    freed = torch.zeros(3)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="0 bytes"):
        write(freed)
    original = torch.zeros(3)
    assert write(original._lazy_clone()).eq(1).all()
    assert not original.any()


def test_a_known_call_still_sees_gradients_and_the_negative_bit():
    ones = torch.ones(3)
    primcache.mul(ones, ones)
    assert primcache.mul(ones, ones._neg_view()).eq(-1).all()
    assert primcache.mul(ones._neg_view(), ones).eq(-1).all()
    assert primcache.mul(ones, torch.ones(3, requires_grad=True)).requires_grad


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_layer_norm_reads_each_calls_own_parameters(route):
    with in_onednn() if route == "onednn" else in_our_kernel("layer_norm"):
        primcache.layer_norm(torch.randn(5, 8), (8,))
    before = primcache.stats()
    wide, row = torch.randn(2, 16), torch.randn(8)
    for input in (torch.randn(5, 8), row):
        for weight, bias in [torch.randn(2, 8), torch.randn(2, 8), wide[:, ::2], (row, row)] * 2:
            with primcache.override(route=route):
                actual = primcache.layer_norm(input, (8,), weight, bias)
            torch.testing.assert_close(actual, torch.layer_norm(input, (8,), weight, bias))
    assert not (primcache.stats() - before).fallbacks
    with pytest.raises(RuntimeError, match="shape"):
        primcache.layer_norm(torch.randn(5, 8), (8,), torch.randn(7), torch.randn(8))


@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_a_known_call_reads_its_parameters_and_sees_their_gradients(route):
    norm, input = primcache.optimize(torch.nn.LayerNorm(8)), torch.randn(5, 8)
    with torch.no_grad(), primcache.override(route=route):
        norm(input)
        norm.bias.add_(3)
        torch.testing.assert_close(norm(input), torch.layer_norm(input, (8,)) + 3)
    norm(input).sum().backward()
    assert norm.bias.grad.eq(5).all()
    plain = (each.detach().requires_grad_() for each in (norm.weight, norm.bias))
    assert primcache.layer_norm(input, (8,), *plain).requires_grad


@given(
    st.data(),
    shapes(max_rank=2, max_elements=70),
    st.sampled_from([(7, 5), (512, 512)]),
    st.booleans(),
    settings,
)
def test_a_recording_changes_nothing_of_a_linear_layer(data, leading, sizes, has_bias, changes):
    layer = primcache.optimize(torch.nn.Linear(*sizes, bias=has_bias))
    input = data.draw(tensors((*leading, sizes[0]), torch.float32))
    results, facts = [], []
    for watcher in (nullcontext, primcache.record):
        primcache.clear()
        before = primcache.stats()
        with torch.no_grad(), primcache.override(**changes), watcher():
            *_, result = (layer(input) for _ in range(3))
        counted = primcache.stats() - before
        results.append(result)
        facts.append((result.stride(), counted.calls, counted.hits, counted.bypasses))
    assert_same_bits(*results)
    assert facts[0] == facts[1]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("route", ["onednn", "fastest"])
@torch.no_grad()
def test_linear_layers_of_one_shape_share_a_signature_but_no_parameters(route, has_bias):
    first, second = (primcache.optimize(torch.nn.Linear(9, 6, has_bias)) for _ in range(2))
    input = torch.randn(5, 9)
    with primcache.override(route=route):
        first(input)
    with primcache.override(route=route), without_learning():
        for layer in (second, first, second):
            for parameter in layer.parameters():
                parameter.add_(1)
            torch.testing.assert_close(layer(input), F.linear(input, layer.weight, layer.bias))


def test_a_known_linear_layer_still_sees_what_changes_a_call():
    layer, input = primcache.optimize(torch.nn.Linear(9, 6)), torch.randn(5, 9)
    layer.requires_grad_(False)
    expected = F.linear(input, layer.weight, layer.bias)
    for _ in range(2):
        torch.testing.assert_close(layer(input), expected)
    torch.testing.assert_close(layer((-input)._neg_view()), expected)
    torch.testing.assert_close(layer(input.T.contiguous().T), expected)
    torch.testing.assert_close(torch.vmap(layer)(input[None])[0], expected)
    assert layer(input.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert layer(input).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="dtype"):
        layer(input.double())
    freed = input.clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="0 bytes"):
        layer(freed)
    layer.bias.data = layer.bias.repeat_interleave(2)[::2]
    torch.testing.assert_close(layer(input), expected)
    del layer.bias
    layer.bias = 1.0
    with pytest.raises(TypeError, match="bias"):
        layer(input)
