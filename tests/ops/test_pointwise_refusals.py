"""Invalid calls raise what torch raises, and a refused write changes nothing."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from support.comparison import assert_same_bits
from support.outcomes import in_onednn
from support.pointwise import NAMES, SOFTMAXES, Call, plain_call

import primcache

X = torch.linspace(-2, 2, 12).view(3, 4)
# A torch that still has named tensors takes a string for the name of a dimension.
NO_INDEX = [0] if hasattr(torch.Tensor, "refine_names") else "0"
INVALID = [
    *(Call(name, (X,), {"dim": dim}) for name in SOFTMAXES for dim in (2, -3, 1.0, True, NO_INDEX)),
    Call("softmax", (X.long(),), {"dim": 1}),
    Call("softmax", (X,), {"dim": 1, "dtype": torch.int32}),
    Call("softmax", (X,), {"dim": 1, "dtype": "float32"}),
    Call("softmax", (X[0, 0],), {"dim": 1}),
    Call("softmax", (X[:0],), {"dim": 2}),
    *(Call("exp", (operand,), {}) for operand in (None, 1.0, [1.0], X.numpy().data)),
    Call("relu", (X > 0,), {}),
    Call("mish", (X.long(),), {}),
    Call("gelu", (X,), {"approximate": "erf"}),
    Call("gelu", (X,), {"approximate": ["tanh"]}),
    Call("hardtanh", (X,), {"min_val": 1.0, "max_val": -1.0}),
    Call("leaky_relu", (X,), {"negative_slope": "0.5"}),
    Call("leaky_relu", (X,), {"negative_slope": 1e300}),
    Call("elu", (X,), {"alpha": Fraction(1)}),
    Call("softplus", (X,), {"beta": None}),
    Call("add", (X, X.T), {}),
    Call("add", (X, None), {}),
    Call("add", (X, 2**70), {}),
    *(Call("add", (X, X), {"alpha": alpha}) for alpha in (True, 1 + 0j, Fraction(1), None, 1e300)),
    Call("add", (X.long(), X.long()), {"alpha": 1.0}),
    Call("sub", (X, True), {}),
    Call("sub", (X, X > 0), {}),
    Call("div", (X, X), {"rounding_mode": "ceil"}),
    Call("div", (X.long(), X.long() * 0), {"rounding_mode": "floor"}),
    Call("maximum", (X, 1.0), {}),
    Call("minimum", (X.cfloat(), X), {}),
]


@pytest.fixture(params=[{"route": "onednn"}, {"route": "fastest"}], ids=str)
def any_route(request):
    with primcache.override(**request.param):
        yield


@pytest.mark.usefixtures("any_route")
@pytest.mark.parametrize("call", INVALID, ids=lambda call: call.name)
def test_invalid_call_raises_torchs_exception_and_writes_nothing(call):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError, OverflowError)) as torchs:
        call.eager()
    # A valid call first: an invalid one whose arguments compare equal must not find its plan.
    plain_call(call.name, X, X).run()
    primcache.softmax(X, 1)
    out = torch.full_like(X, 7)
    before = primcache.stats()
    for form in ({}, {"out": out}):
        with pytest.raises(torchs.type) as ours:
            call.run(**form)
        assert ours.type is torchs.type
    assert out.eq(7).all()
    assert (primcache.stats() - before).calls == 0


def inference_tensor():
    with torch.inference_mode():
        return X.clone()


REFUSED = {
    "expanded": (lambda: X[:1].clone().expand(3, 4), "12 elements.*got 4 addresses"),
    "sliding window": (lambda: X.flatten()[:6].clone().unfold(0, 4, 1), "got 6 addresses"),
    "leaf": (lambda: X.clone().requires_grad_(), "got a leaf"),
    "view of a leaf": (lambda: X.clone().requires_grad_()[:], "got a view of a leaf"),
    "inference": (inference_tensor, "got an inference tensor"),
}
REFUSED_AS_OUT = {
    "smaller": (lambda: X[:2].clone(), r"\(3, 4\), got \(2, 4\)"),
    "same count": (lambda: X.flatten().clone(), r"\(3, 4\), got \(12,\)"),
    "integer": (X.long, "float.*got torch.int64"),
}


def check_refused(destination, message, write):
    before, counted = destination.detach().clone(), primcache.stats()
    version = None if destination.is_inference() else destination._version
    with pytest.raises(primcache.InplaceError, match=message):
        write()
    assert_same_bits(destination, before)
    assert version is None or destination._version == version
    assert (primcache.stats() - counted).calls == 0


@pytest.mark.usefixtures("any_route")
@pytest.mark.parametrize("kind", [*REFUSED, *REFUSED_AS_OUT])
def test_refused_write_changes_nothing(kind):
    make, message = (REFUSED | REFUSED_AS_OUT)[kind]
    for name in NAMES:
        out = make()
        for source in (X, X.double()):
            call = plain_call(name, source, source)
            # A float64 result fails the stricter operators' dtype rule first.
            expected = message if source is X else "expected .*got "
            check_refused(out, expected, lambda call=call, out=out: call.run(out=out))
        if kind in REFUSED:
            check_refused(out, message, plain_call(name, out, X).in_place)


@pytest.mark.usefixtures("any_route")
def test_in_place_never_broadcasts_resizes_or_narrows_its_destination():
    row, empty, counts = torch.zeros(1, 4), torch.zeros(0), torch.arange(4)
    check_refused(row, r"\(3, 4\), got \(1, 4\)", lambda: primcache.add_(row, torch.zeros(3, 4)))
    check_refused(empty, r"\(2, 0\), got \(0,\)", lambda: primcache.mul_(empty, torch.zeros(2, 0)))
    check_refused(counts, "float32, got torch.int64", lambda: primcache.div_(counts, 2))
    check_refused(counts, "float32, got torch.int64", lambda: primcache.exp_(counts))


def test_protected_tensors_are_writable_in_their_own_modes():
    leaf, frozen = X.clone().requires_grad_(), inference_tensor()
    with in_onednn(2):
        with torch.no_grad():
            primcache.mish_(leaf)
        with torch.inference_mode():
            primcache.mish_(frozen)
    torch.testing.assert_close(leaf.detach(), torch.nn.functional.mish(X))
    assert_same_bits(frozen, leaf)


def test_interlocking_strides_without_a_shared_address_are_a_destination():
    out = torch.full((20,), torch.nan).as_strided((3, 4), (4, 3))
    with in_onednn():
        primcache.exp(X, out=out)
    torch.testing.assert_close(out, X.exp())


@pytest.mark.parametrize("route", ["onednn", "fastest"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_out_takes_a_cast_of_the_result(dtype, route):
    with primcache.override(route=route):
        out = primcache.add(X, 0.5, out=torch.full(X.shape, torch.nan, dtype=dtype))
    assert torch.equal(out, (X + 0.5).to(dtype))


def test_inplace_and_out_together_are_refused():
    with pytest.raises(ValueError, match="got both"):
        primcache.relu(X.clone(), inplace=True, out=X.clone())


@pytest.mark.parametrize(
    ("name", "keyword"),
    [("leaky_relu", "negative_slope"), ("elu", "alpha"), ("add", "alpha"), ("hardtanh", "min_val")],
)
def test_equal_parameters_give_equal_bits_whichever_came_first(name, keyword):
    def run(value):
        with in_onednn():
            return plain_call(name, X * -0.0 + X.clamp(max=0), X).run(**{keyword: value})

    for values in ([0.5, np.float32(0.5), np.float64(0.5)], [0.0, -0.0, 0, np.int64(0)]):
        expected = run(values[0])
        for value in values:
            primcache.clear()
            primcache.configure(onednn_capacity=0)
            assert_same_bits(run(value), expected)


@pytest.mark.parametrize(
    "call",
    [
        Call("softplus", (torch.tensor([1.0001, 0.5]),), {"threshold": 1}),
        Call("softplus", (X,), {"beta": 0.01}),
        Call("elu", (X / 1000,), {"alpha": 1000.0}),
        Call("hardtanh", (X,), {"max_val": torch.inf}),
        Call("leaky_relu", (X,), {"negative_slope": torch.nan}),
        Call("leaky_relu", (X,), {"negative_slope": torch.tensor(0.5)}),
        Call("add", (X, 1j), {}),
        Call("add", (2, 3), {}),
    ],
    ids=lambda call: call.name,
)
def test_what_onednn_cannot_do_is_torchs_to_compute(call):
    before = primcache.stats()
    with primcache.override(route="onednn"):
        assert_same_bits(call.run(), call.eager())
    assert (primcache.stats() - before).fallbacks == {"unimplemented": 1}
