import math
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.attention import DTYPES, Call, assert_attention, calls
from support.comparison import assert_same_bits, assert_same_format
from support.dense import assert_same_specials, misaligned, poisoned_results
from support.outcomes import ISAS, in_onednn, in_our_kernel, on_route
from torch.nn.attention import SDPBackend, sdpa_kernel

import primcache
from primcache.core import library
from primcache.core.dtypes import FLOATS
from primcache.models.layers.attention import attention

every_route = pytest.mark.parametrize("route", [*ISAS, "onednn"])
every_build = pytest.mark.parametrize("route", ISAS)
SPECIALS = [math.nan, math.inf, -math.inf, 3e38]


@pytest.fixture(autouse=True)
def _onednn_has_every_dtype(monkeypatch):
    """Its plan stages 16-bit operands as float32, and so can be tested on any processor."""
    runs = library.runs
    monkeypatch.setattr(library, "runs", lambda dtype: dtype in FLOATS or runs(dtype))


@contextmanager
def ran_on(route, calls=1):
    kernel = in_onednn(calls) if route == "onednn" else in_our_kernel("attention", calls)
    with on_route(route), kernel, poisoned_results():
        yield


def plain(queries, keys, heads=2, width=8, dtype=torch.float32, **options):
    tensors = (torch.randn(1, heads, length, width).to(dtype) for length in (queries, keys, keys))
    return Call(*tensors, **options)


@every_route
@given(calls())
def test_any_attention(route, call):
    repairs = primcache.stats().repairs
    with ran_on(route):
        actual = call.ours()
    assert_attention(actual, call)
    assert route == "onednn" or primcache.stats().repairs == repairs


@every_route
@given(calls(), st.integers(0, 3), st.sampled_from(SPECIALS), st.sampled_from([0, -1]))
def test_special_values_land_where_eager_has_them(route, call, operand, special, corner):
    tensor = call[operand]
    if tensor is None or not tensor.is_floating_point():
        tensor = call.value
    tensor[(corner,) * tensor.dim()] = torch.tensor(special).to(tensor.dtype)
    with ran_on(route):
        actual = call.ours()
    assert_same_specials(actual, call.eager())


@every_route
@pytest.mark.parametrize("special", SPECIALS)
@pytest.mark.parametrize("operand", ["key", "value"])
@pytest.mark.parametrize("queries", [1, 40, 600])
def test_a_special_value_in_a_hidden_block_shows_as_in_eager(route, queries, operand, special):
    call = plain(queries, 600, heads=1)
    getattr(call, operand)[0, 0, -2] = special
    keep = (torch.arange(600) < 100)[None]
    for hidden in call._replace(is_causal=True), call._replace(attn_mask=keep):
        with ran_on(route):
            actual = hidden.ours()
        assert_same_specials(actual, hidden.eager())


@every_route
@pytest.mark.parametrize("queries", [2, 9, 200])
def test_a_row_without_keys_is_zero_as_in_eager(route, queries):
    keep = torch.ones(queries, 200).bool().tril(-(queries // 2))
    call = plain(queries, 200, attn_mask=keep)
    with ran_on(route):
        actual = call.ours()
    assert not actual[:, :, : queries // 2].any()
    assert_attention(actual, call)


@every_route
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [2, 150])
def test_the_lowest_number_as_a_mask_hides_no_whole_row(route, queries, dtype):
    mask = torch.full((queries, 150), torch.finfo(dtype).min, dtype=dtype).triu()
    call = plain(queries, 150, dtype=dtype, attn_mask=mask)
    with ran_on(route):
        actual = call.ours()
    assert actual[:, :, 0].all()
    torch.testing.assert_close(
        actual, call.eager(), rtol=0, atol=max(8 * torch.finfo(dtype).eps, 1e-5)
    )


@every_route
@pytest.mark.parametrize(
    ("shape", "keys", "is_causal"),
    [((7, 4, 150), 150, False), ((1, 2, 700), 700, True), ((2, 18, 3), 5000, False)],
)
def test_calls_that_are_taken_in_parts(route, shape, keys, is_causal):
    key, value = torch.randn(2, shape[0], 1, keys, 8)
    mask = torch.rand(shape[0], 1, 1, keys) < 0.8
    call = Call(torch.randn(*shape, 8), key, value, mask, is_causal, enable_gqa=True)
    with ran_on(route):
        actual = call.ours()
    assert_attention(actual, call)


@every_build
@pytest.mark.parametrize("queries", [1, 333])
def test_the_thread_count_changes_no_bit(route, queries):
    query, (key, value) = torch.randn(1, 9, queries, 16), torch.randn(2, 1, 3, 333, 16)
    call, results = Call(query, key, value, is_causal=queries > 1, enable_gqa=True), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        with ran_on(route):
            results.append(call.ours())
        assert_same_bits(results[-1], results[0])
    assert_attention(results[0], call)


@every_route
def test_overlapping_rows_and_odd_addresses(route):
    call = plain(11, 9)
    overlapping = call._replace(query=torch.randn(1, 2, 18).unfold(-1, 8, 1))
    for unusual in overlapping, Call(*map(misaligned, call[:3])):
        with ran_on(route):
            actual = unusual.ours()
        assert_attention(actual, Call(*(tensor.contiguous().clone() for tensor in unusual[:3])))


def test_a_models_attention_is_the_public_one_under_another_name():
    call = plain(70, 70)
    with in_our_kernel("attention", 2) as recording:
        assert_same_bits(attention(*call[:4], None, call.is_causal), call.ours())
    assert [event.op for event in recording.events] == ["attention", "scaled_dot_product_attention"]


@every_route
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("keys", "small"), [(2, 1), (200, 0), (200, 199)])
@pytest.mark.parametrize("score", [-88.0, -95.0])
def test_a_subnormal_weight_counts_if_its_value_is_huge(route, queries, keys, small, score):
    """Wherever its key stands: in a later block, it is the earlier sums that shrink so far."""
    query, key, value = torch.ones(queries, 1), torch.full((keys, 1), -200.0), torch.zeros(keys, 1)
    key[small], key[0 if small else -1], value[small] = score, 0, 3e38
    with ran_on(route):
        actual = primcache.scaled_dot_product_attention(query, key, value)
    expected = torch.full_like(actual, 3e38 * math.exp(score))
    torch.testing.assert_close(actual, expected, rtol=1.3e-6, atol=1e-5)


def test_autocast_as_in_eager():
    call = plain(9, 9, attn_mask=torch.randn(9, 9))
    with torch.autocast("cpu"), ran_on(ISAS[0]):
        actual = call.ours()
    assert_attention(actual, Call(*(tensor.bfloat16() for tensor in call[:4])))


def test_the_result_is_contiguous_where_eager_passes_over_its_flash_kernel():
    call = Call(*torch.randn(3, 2, 9, 4, 8).transpose(2, 3))
    with sdpa_kernel(SDPBackend.MATH):
        assert_same_format(call.ours(), call.eager())
    call = call._replace(attn_mask=torch.randn(9, 9, requires_grad=True))
    assert_same_format(call.ours(), call.eager())


@given(calls([torch.float32]), st.booleans())
def test_gradients(call, builds_graph):
    leaves = [tensor.requires_grad_() for tensor in call[:3]]
    with ran_on(ISAS[0]):
        actual = call.ours()
    seed = torch.randn_like(actual)
    found = torch.autograd.grad(actual, leaves, seed, create_graph=builds_graph)
    torch.testing.assert_close(
        found, torch.autograd.grad(call.eager(), leaves, seed), rtol=1e-3, atol=1e-3
    )


def test_second_derivatives_of_one_tensor_in_every_place():
    leaf, found = torch.randn(1, 2, 5, 4, requires_grad=True), []
    for function, x in (Call.ours, leaf), (Call.eager, leaf[None]):
        loss = function(Call(x, x, x, is_causal=True)).sin().sum()
        (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
        found.append((first, *torch.autograd.grad(first.sin().sum(), leaf)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [
        (torch.float64, {}, "dtype"),
        (torch.float32, {"dropout_p": 0.5}, "unimplemented"),
        (torch.float32, {"is_causal": True, "scale": -1.0}, "unimplemented"),
    ],
)
def test_what_no_kernel_takes_is_counted_and_refused_under_strict(dtype, options, reason):
    tensors, results = plain(9, 9, dtype=dtype)[:3], []
    with primcache.record() as recording:
        for module in primcache, F:
            torch.manual_seed(0)
            results.append(module.scaled_dot_product_attention(*tensors, **options))
    assert_same_bits(*results)
    assert [event.reason for event in recording.events] == [reason]
    with primcache.override(strict=True), pytest.raises(primcache.FallbackError):
        primcache.scaled_dot_product_attention(*tensors, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_mask": torch.ones(5, 9).bool()},
        {"attn_mask": torch.ones(9).bool()},
        {"attn_mask": torch.ones(2, 1, 4, 9, 9)},
        {"attn_mask": torch.ones(9, 9).long()},
        {"attn_mask": torch.ones(9, 9).half()},
        {"attn_mask": torch.ones(4, 9, 9), "is_causal": True},
        {"attn_mask": torch.ones(9, 9, requires_grad=True), "is_causal": True},
        {"key": torch.ones(1, 4, 9, 7)},
        {"key": torch.ones(1, 4, 9, 8).half()},
        {"key": torch.ones(1, 2, 9, 8), "value": torch.ones(1, 2, 9, 8)},
        {"key": torch.ones(1, 3, 9, 8), "value": torch.ones(1, 3, 9, 8), "enable_gqa": True},
        {"value": torch.ones(1, 4, 8, 5)},
        {"query": torch.ones(8)},
        {"query": None},
        {"is_causal": 1},
        {"scale": "1"},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_an_invalid_call_raises_as_in_eager(changes):
    call = plain(9, 9, heads=4)._replace(**changes)
    with pytest.raises((RuntimeError, TypeError, IndexError)) as by_eager:
        call.eager()
    with pytest.raises(by_eager.type):
        call.ours()


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_backend_takes_causal_grouped_and_single_query_attention(route, dtype):
    def model(*operands, is_causal):
        return F.scaled_dot_product_attention(*operands, is_causal=is_causal, enable_gqa=True)

    torch._dynamo.reset()
    compiled = torch.compile(model, backend="primcache", dynamic=True)
    for queries, keys in (9, 9), (1, 10), (1, 11):
        query = torch.randn(1, queries, 6, 8).to(dtype).transpose(1, 2)
        key, value = (torch.randn(1, 2, keys, 8).to(dtype) for _ in range(2))
        with ran_on(route):
            actual = compiled(query, key, value, is_causal=queries > 1)
        assert_attention(actual, Call(query, key, value, None, queries > 1, enable_gqa=True))


def test_the_backend_keeps_the_layout_of_a_graph_without_flash_attention():
    def model(*operands):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*operands).view(-1)

    torch._dynamo.reset()
    operands = [torch.randn(2, 9, 4, 8).transpose(1, 2) for _ in range(3)]
    actual = torch.compile(model, backend="primcache")(*operands)
    assert_same_bits(actual, model(*operands))
