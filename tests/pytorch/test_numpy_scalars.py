"""NumPy's scalars and dtypes, wherever Python's and torch's go."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import primcache
from primcache import InplaceError

CALLS = {
    "layer_norm": lambda x, n: primcache.layer_norm(x, (n(4),), eps=n(0.25)),
    "rms_norm": lambda x, n: primcache.rms_norm(x, [n(4)], eps=n(0.25)),
    "group_norm": lambda x, n: primcache.group_norm(x, n(2), eps=n(0.25)),
    "addmm": lambda x, n: primcache.addmm(x, x, x, beta=n(2.0), alpha=n(3)),
    "softmax": lambda x, n: primcache.softmax(x, n(0), n(torch.float32), scale=n(0.5)),
    "log_softmax": lambda x, n: primcache.log_softmax(x, dtype=n(torch.float32)),
    "add": lambda x, n: primcache.add(x, n(1.5), alpha=n(2)),
    "mul": lambda x, n: primcache.mul(x, n(True)),
    "leaky_relu": lambda x, n: primcache.leaky_relu(x, n(0.5), n(False)),
    "hardtanh": lambda x, n: primcache.hardtanh(x, n(-0.5), n(1)),
    "conv1d": lambda x, n: primcache.conv1d(
        x[None], x[:, :, None], None, n(2), (n(1),), n(1), n(1)
    ),
    "attention": lambda x, n: primcache.scaled_dot_product_attention(
        *[x[None, None]] * 3, None, n(0.0), n(True), scale=n(0.5), enable_gqa=n(False)
    ),
}
SPELLINGS = {
    "narrow": {float: np.float16, int: np.uint8, torch.dtype: lambda _: np.float32},
    "usual": {float: np.float32, int: np.int64, torch.dtype: lambda _: np.dtype("f4")},
    "wide": {float: np.longdouble, int: np.uint64, torch.dtype: lambda _: np.dtype(">f4")},
}


def spelled(spelling):
    return lambda value: SPELLINGS[spelling].get(type(value), np.bool_)(value)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.Tensor.numpy])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_shares_the_plan_of_its_plain_spelling(name, kind, spelling):
    x = kind(torch.randn(4, 4))
    with primcache.record() as recording:
        expected, actual = CALLS[name](x, lambda value: value), CALLS[name](x, spelled(spelling))
    first, second = recording.events
    assert (first.outcome, second.outcome, second.key) == ("miss", "hit", first.key)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("make", "mode"),
    [
        (torch.Tensor.double, nullcontext),
        (torch.Tensor.requires_grad_, nullcontext),
        (torch.Tensor.clone, lambda: FlopCounterMode(display=False)),
    ],
    ids=["fallback", "gradient", "mode"],
)
def test_the_other_routes_take_them_too(name, make, mode):
    x = make(torch.randn(4, 4))
    with mode():
        assert torch.equal(CALLS[name](x, spelled("usual")), CALLS[name](x, lambda value: value))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", [np.float32, np.dtype("f4")])
def test_a_compiled_call_takes_a_dtype(dtype):
    x = torch.randn(4, 4).half()
    compiled = torch.compile(lambda x: primcache.softmax(x, dtype=dtype), backend="eager")
    assert torch.equal(compiled(x), primcache.softmax(x, dtype=torch.float32))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["layer_norm", "addmm"])
def test_a_compiled_call_takes_a_scalar(name):
    x, numbers = torch.randn(4, 4), {0.25: np.float32(0.25), 2.0: np.float32(2)}
    compiled = torch.compile(CALLS[name], backend="eager")
    actual = compiled(x, lambda value: numbers.get(value, value))
    assert torch.equal(actual, CALLS[name](x, lambda value: value))


def test_a_dtype_that_torch_lacks_is_refused():
    with pytest.raises(TypeError, match="dtype that torch has, got NumPy's datetime64"):
        primcache.softmax(np.zeros(3, "f4"), dtype=np.datetime64)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_an_empty_array_is_not_resized(shape):
    before = primcache.stats().calls
    with pytest.raises(InplaceError, match=r"expected a destination of shape .*, got \(0,\)"):
        primcache.exp(np.zeros(shape, "f4"), out=np.empty(0, "f4"))
    assert primcache.stats().calls == before
    out = np.empty((0, 3), "f4")
    assert primcache.exp(np.zeros((0, 3), "f4"), out=out) is out


def test_settings_take_them():
    primcache.configure(capacity=np.int64(1))
    with primcache.record(limit=np.int32(5)), primcache.override(strict=np.True_):
        primcache.softmax(torch.zeros(2))
        primcache.softmax(torch.zeros(3))
        with pytest.raises(primcache.FallbackError):
            primcache.softmax(torch.zeros(2).double())
    assert primcache.stats().entries == 1
