import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import dense
from support.comparison import assert_matches, bytes_around
from support.dense import assert_product, by_torch, poisoned_results, sides, weight_for
from support.outcomes import in_onednn

import primcache
from primcache.testing.strategies import broadcastable_to, shapes, tensors

batches = shapes(max_rank=2, max_elements=6)
row_counts = sides | st.integers(1, 300)


def _check(data, name, operands, length, packed=False, **options):
    """Calls an operator for a new result or into a poisoned destination of any layout."""
    given = [operands[0], weight_for(packed, operands[1]), *operands[2:]]
    out = None
    if data.draw(st.booleans(), "out="):
        shape = tuple(by_torch(name, *operands, **options).shape)
        out = data.draw(tensors(shape, operands[0].dtype, broadcast=False)).fill_(math.nan)
        around = bytes_around(out)
    with in_onednn(), poisoned_results():
        result = getattr(primcache, name)(*given, **options, out=out)
    assert_product(result, name, *operands, length=length, check_format=out is None, **options)
    if out is not None:
        assert result is out
        assert torch.equal(bytes_around(out), around)


@given(st.data(), batches, sides, sides, sides, dense.dtypes)
def test_matmul_follows_every_rank_and_broadcast_rule(data, batch, rows, inner, columns, dtype):
    def operand(*matrix):
        leading = st.just(batch) | broadcastable_to(batch)
        shape = leading.map(lambda sizes: sizes + matrix) | st.just((inner,))
        return data.draw(tensors(shape, dtype))

    _check(data, "matmul", [operand(rows, inner), operand(inner, columns)], inner)


@given(st.data(), st.integers(1, 4), sides, sides, sides, dense.dtypes)
def test_bmm(data, count, rows, inner, columns, dtype):
    sizes = (count, rows, inner), (count, inner, columns)
    _check(data, "bmm", [data.draw(tensors(shape, dtype)) for shape in sizes], inner)


@given(st.data(), row_counts, sides, sides, dense.dtypes, st.sampled_from([1, 0.5, -2]))
def test_addmm(data, rows, inner, columns, dtype, alpha):
    beta = data.draw(st.sampled_from([1, 0, -0.25] if dtype == torch.float32 else [1, 0]))
    sizes = broadcastable_to((rows, columns)), (rows, inner), (inner, columns)
    operands = [data.draw(tensors(shape, dtype)) for shape in sizes]
    _check(data, "addmm", operands, inner + 2, beta=beta, alpha=alpha)


@pytest.mark.parametrize("packed", [False, True])
@given(st.data(), batches | st.tuples(row_counts), sides, sides, dense.dtypes, dense.activations)
def test_linear(packed, data, leading, inner, columns, dtype, activation):
    operands = [
        data.draw(tensors((*leading, inner), dtype)),
        data.draw(tensors((columns, inner), dtype)),
        data.draw(st.none() | tensors((columns,), dtype)),
    ]
    shape = (*leading, columns)
    residual = data.draw(st.none() | tensors(st.just(shape) | broadcastable_to(shape), dtype))
    _check(data, "linear", operands, inner, packed, activation=activation, residual=residual)


@pytest.mark.parametrize("packed", [False, True])
def test_a_long_sum_of_positive_terms_keeps_to_the_bound(packed):
    input, weight = torch.rand(9, 4096), torch.rand(40, 4096)
    with in_onednn():
        result = primcache.linear(input, weight_for(packed, weight))
    assert_product(result, "linear", input, weight, length=4096)


def test_transposed_sliced_batches_with_a_long_inner_size():
    first, second = torch.randn(6, 2100, 5)[::2].mT, torch.randn(3, 2200, 20)[:, :2100]
    with in_onednn():
        result = primcache.bmm(first, second)
    assert_product(result, "bmm", first, second, length=2100)


@pytest.mark.parametrize("dtype", dense.DTYPES, ids=str)
@pytest.mark.parametrize("inner", [1, 3, 16, 143])
@pytest.mark.parametrize("name", ["linear", "packed", "matmul", "bmm"])
def test_infinity_meets_no_padding(name, inner, dtype):
    input, weight = torch.ones(2, 3, inner, dtype=dtype), torch.ones(17, inner, dtype=dtype)
    input[0, 0, -1], input[1, 2, 0], weight[16, -1] = math.inf, math.inf, -math.inf
    other = {"matmul": weight.T.contiguous(), "bmm": weight.T.repeat(2, 1, 1)}.get(name, weight)
    operator = "linear" if name == "packed" else name
    with in_onednn():
        result = getattr(primcache, operator)(input, weight_for(name == "packed", other))
    dense.assert_same_specials(result, by_torch(operator, input, other))


def test_beta_of_zero_ignores_the_addend():
    with in_onednn():
        result = primcache.addmm(
            torch.full((2, 3), math.nan), torch.ones(2, 4), torch.ones(4, 3), beta=0
        )
    assert result.eq(4).all()


@pytest.mark.parametrize("factor", ["alpha", "beta"])
def test_a_factor_that_is_zero_in_float32_counts_as_zero(factor):
    operands = [torch.ones(2, 2) for _ in range(3)]
    operands[factor == "alpha"].fill_(math.inf)
    options = {factor: 1e-60}
    assert_matches(primcache.addmm(*operands, **options), torch.addmm(*operands, **options))


@pytest.mark.parametrize("packed", [False, True])
def test_misaligned_operands(packed):
    operands = torch.randn(5, 33), torch.randn(18, 33), torch.randn(18)
    residual = torch.randn(5, 18)
    input, weight, bias, shifted, out = map(dense.misaligned, (*operands, residual, residual))
    with in_onednn():
        primcache.linear(input, weight_for(packed, weight), bias, residual=shifted, out=out)
    assert_product(out, "linear", *operands, length=33, residual=residual)


@pytest.mark.parametrize(("rows", "inner", "columns"), [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_zero_sizes_fall_back(rows, inner, columns):
    first, second, bias = torch.ones(rows, inner), torch.ones(inner, columns), torch.ones(columns)
    calls = {
        "matmul": (first, second),
        "bmm": (first[None], second[None]),
        "addmm": (bias, first, second),
        "linear": (first, second.T, bias),
    }
    with primcache.record() as recording:
        for name, operands in calls.items():
            assert_matches(getattr(primcache, name)(*operands), by_torch(name, *operands))
    assert [event.reason for event in recording.events] == ["empty"] * 4


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("matmul", [(2, 3), (4, 5)]),
        ("matmul", [(2, 2, 3), (3, 3, 5)]),
        ("matmul", [(), (3,)]),
        ("bmm", [(1, 2, 3), (2, 3, 4)]),
        ("bmm", [(2, 3), (3, 4)]),
        ("addmm", [(3, 4), (2, 3), (3, 4)]),
        ("addmm", [(1, 2, 4), (2, 3), (3, 4)]),
        ("linear", [(2, 3), (4, 5)]),
        ("linear", [(2, 3), (4, 3), (5,)]),
        ("linear", [(), (4, 1)]),
    ],
)
def test_mismatched_shapes_raise_what_torch_raises(name, sizes):
    operands = [torch.ones(shape) for shape in sizes]
    with pytest.raises(RuntimeError) as expected:
        by_torch(name, *operands)
    with pytest.raises(RuntimeError) as actual:
        getattr(primcache, name)(*operands)
    assert str(actual.value) == str(expected.value)


@pytest.mark.parametrize("packed", [False, True])
def test_mismatched_dtypes_are_both_named(packed):
    weight = weight_for(packed, torch.ones(4, 3, dtype=torch.float64))
    with pytest.raises(RuntimeError, match=r"(?i)float.*double"):
        primcache.linear(torch.ones(2, 3), weight)


def test_the_dtype_is_part_of_the_key():
    with primcache.record() as recording:
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
            result = primcache.matmul(
                torch.ones(4, 16, dtype=dtype), torch.ones(16, 8, dtype=dtype)
            )
            assert_matches(result, torch.full((4, 8), 16, dtype=dtype))
    assert recording.events[-1].outcome == "hit"


def test_a_plain_weight_is_read_afresh_on_every_call():
    input, weight = torch.ones(2, 16), torch.ones(8, 16)
    with in_onednn(4):
        assert primcache.linear(input, weight).eq(16).all()
        weight.mul_(2)
        assert primcache.linear(input, weight).eq(32).all()
        weight.data.mul_(2)
        assert primcache.linear(input, weight).eq(64).all()
        weight.numpy().fill(5)
        assert primcache.linear(input, weight).eq(80).all()
