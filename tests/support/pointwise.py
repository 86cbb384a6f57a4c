"""Calls of the softmax, activation and elementwise operators, and torch's answer to each."""

import inspect
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from support.comparison import assert_matches, in_float64, softmax_tolerances
from support.outcomes import ISAS, assert_ran_in_onednn, on_route, onednn_runs

import primcache
from primcache.ops.table import PUBLIC
from primcache.testing import strategies

FAMILIES = ("softmax", "activation", "elementwise")
NAMES = [name for name, op in PUBLIC.items() if op.family in FAMILIES]
SOFTMAXES = [name for name in NAMES if PUBLIC[name].family == "softmax"]
BINARY = [name for name in NAMES if len(PUBLIC[name].operands) == 2]
UNARY = [name for name in NAMES if name not in SOFTMAXES + BINARY]

FLOATS = st.sampled_from([torch.float32] * 4 + [torch.bfloat16] * 2 + [torch.half, torch.double])
DTYPES = FLOATS | st.sampled_from([torch.bool, torch.uint8, torch.int32, torch.int64])
NUMBERS = st.sampled_from([2, -3, 0, 0.1, -2.5, True, 2**40 + 1, 7e4, 1e-50, 1e300]) | (
    strategies.special_values()
)
EVERY_ROUTE = ["onednn", "fastest", *ISAS[:-1]]
"""oneDNN, the default settings, and each other build of our kernels."""
ROUTES = st.sampled_from(["onednn", "fastest", *EVERY_ROUTE])
OWN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# Values that oneDNN takes, by the attribute's name in the operator table.
_ATTRIBUTES = {
    "negative_slope": st.sampled_from([0.01, 0, 0.5, -1.5, 3]),
    "alpha": st.sampled_from([1, 1, 0, 2, -1, 0.3, -15.5]),
    "approximate": st.sampled_from(["none", "tanh"]),
    "beta": st.sampled_from([1.0, 0.5, 2, -1.0, 100.0]),
    "threshold": st.sampled_from([20.0, 17, 50.0, 1000.0]),
    "min_val": st.sampled_from([-1.0, 0, -0.3]),
    "max_val": st.sampled_from([1.0, 0, 2.7]),
    "rounding_mode": st.sampled_from([None, None, None, "floor", "trunc"]),
    "dtype": st.none() | st.none() | FLOATS,
}


class Call(NamedTuple):
    name: str
    operands: tuple
    keywords: dict

    def run(self, suffix="", **more):
        return getattr(primcache, self.name + suffix)(*self.operands, **self.keywords, **more)

    def in_place(self, by_keyword=False):
        """Runs ``name_``, or ``inplace=True`` where that is asked for and exists."""
        if by_keyword and "inplace" in inspect.signature(getattr(primcache, self.name)).parameters:
            return self.run(inplace=True)
        return self.run("_")

    def eager(self):
        is_activation = PUBLIC[self.name].family == "activation"
        function = getattr(F if is_activation else torch, self.name)
        return function(*self.operands, **self.keywords)

    def answer(self):
        """Torch's answer, to be taken before any operand is overwritten."""
        eager = self.eager()
        operands, keywords, tolerances = self.operands, dict(self.keywords), {}
        if not eager.is_floating_point():
            return Answer(eager, None, tolerances)
        if self.name in SOFTMAXES:
            operands = (operands[0].to(keywords.pop("dtype", None) or eager.dtype),)
            length = eager.shape[keywords["dim"]] if eager.dim() else 1
            tolerances = softmax_tolerances(eager.dtype, length, log=self.name == "log_softmax")
        exact = Call(self.name, tuple(map(in_float64, operands)), keywords).eager()
        return Answer(eager, exact, tolerances, self._where_eager_has_two_answers(eager))

    def _where_eager_has_two_answers(self, eager):
        """In 16 bits, ``alpha * other`` overflows in eager's scalar loop and not its vector one."""
        if self.name not in ("add", "sub") or eager.itemsize != 2:
            return None
        scaled = torch.as_tensor(self.operands[1]).to(eager.dtype) * self.keywords.get("alpha", 1)
        return scaled.isinf().expand(eager.shape)


class Answer(NamedTuple):
    eager: torch.Tensor
    exact: torch.Tensor | None
    tolerances: dict
    may_be_exact: torch.Tensor | None = None

    def check(self, actual, check_format=True):
        eager = self.eager
        if self.may_be_exact is not None and actual.shape == eager.shape:
            is_exact = self.may_be_exact & (actual == self.exact.to(eager.dtype))
            eager = torch.empty_like(eager).copy_(torch.where(is_exact, actual, eager))
        assert_matches(actual, eager, self.exact, **self.tolerances, check_format=check_format)


def plain_call(name, *operands):
    """A call with default parameters, which takes as many of `operands` as the operator has."""
    keywords = {"dim": -1} if name in SOFTMAXES else {}
    return Call(name, operands[: 1 + (name in BINARY)], keywords)


def keywords_for(name, rank, without=()):
    rank = max(rank, 1)
    values = {**_ATTRIBUTES, "dim": st.just(-1) | st.integers(-rank, rank - 1)}
    attributes = PUBLIC[name].attributes
    return st.fixed_dictionaries({key: values[key] for key in attributes if key not in without})


@st.composite
def calls(draw, name, dtypes=FLOATS, min_side=1, writable=False):
    """Calls on any layouts and values. With `writable`, the first operand can take the result."""
    shape = draw(strategies.shapes(min_side=min_side, max_rank=draw(st.sampled_from([3, 4, 7]))))
    dtype = draw(dtypes)
    operands = [draw(strategies.tensors(shape, dtype, special=True, broadcast=not writable))]
    if name in BINARY:
        shapes = st.just(shape) | strategies.broadcastable_to(shape)
        other = strategies.tensors(shapes, st.just(dtype) | dtypes, special=True)
        takes_numbers = name not in ("maximum", "minimum")
        # torch subtracts no booleans. The calls that it refuses come from other dtypes.
        numbers = NUMBERS.filter(lambda number: name != "sub" or not isinstance(number, bool))
        operands.append(draw(numbers if takes_numbers and not draw(st.integers(0, 3)) else other))
        if not writable and draw(st.booleans()):
            operands.reverse()
        if not writable and isinstance(operands[0], torch.Tensor) and not draw(st.integers(0, 3)):
            operands[0] = draw(strategies.tensors(strategies.broadcastable_to(shape), dtype))
    keywords = draw(keywords_for(name, len(shape), without=("dtype",) if writable else ()))
    return Call(name, tuple(operands), keywords)


@contextmanager
def routed(route, call, answer):
    """Runs one call on a route. Asserts whose kernel ran, or that it had reason to fall back."""
    with on_route(route), primcache.record() as recording:
        yield recording
    (event,) = recording.events
    dtype, reasons = answer.eager.dtype, set()
    if not (onednn_runs(dtype) if route == "onednn" else dtype in OWN_DTYPES):
        reasons.add("dtype")
    if not answer.eager.numel():
        reasons.add("empty")
    if call.keywords.get("rounding_mode"):
        reasons.add("unimplemented")
    if reasons:
        assert event.outcome == "fallback", event
        assert event.reason in reasons, event
    elif route == "onednn":
        assert_ran_in_onednn(event)
    else:
        assert event.impl == f"primcache:{'softmax' if call.name in SOFTMAXES else 'pointwise'}"


def poisoned(tensor):
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
