"""Every OpInfo that torch ships for our operators."""

import functools
import inspect
import itertools
import math

import pytest
import torch
from support import opinfo
from support.attention import Call, rounding_of
from support.calls import NOT_IN_ONEDNN
from support.comparison import (
    are_surely_equal,
    assert_matches,
    assert_same_bits,
    softmax_tolerances,
)
from support.opinfo import INFOS, invoke, label, mapped, name_of, ours
from support.outcomes import on_route
from support.pointwise import EVERY_ROUTE, NAMES, OWN_DTYPES
from torch.testing._internal.common_methods_invocations import wrapper_set_seed

import primcache
from primcache.ops.table import PUBLIC

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_ATTENTION = "scaled_dot_product_attention"
_ON_IMAGES = [
    name for name, op in PUBLIC.items() if op.family in ("resampling", "channels", "prelu")
]
_WITH_OWN_KERNEL = {*NAMES, *NOT_IN_ONEDNN, *_ON_IMAGES, _ATTENTION}

KNOWN_FAILURES = {}
"""From a label and a dtype to the reason. One that passes fails the suite."""


def _cases():
    for info in INFOS:
        for dtype in opinfo.dtypes_of(info):
            reason = KNOWN_FAILURES.get((label(info), dtype))
            marks = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
            has_own_kernel = name_of(info) in _WITH_OWN_KERNEL and dtype in OWN_DTYPES
            for route in EVERY_ROUTE if has_own_kernel else ["onednn"]:
                name = f"{label(info)}-{dtype}-{route}"
                yield pytest.param(info, dtype, route, id=name, marks=marks)


def _widened(sample):
    wide = mapped(sample, lambda tensor: tensor.double())
    wide.kwargs.pop("dtype", None)
    if dtype := sample.kwargs.get("dtype"):
        wide.input = sample.input.to(dtype).double()
    return wide


def _tolerances(info, sample, eager):
    """Softmax's stated bound, and that of products at their largest element; else the defaults."""
    name = name_of(info)
    family = PUBLIC[name].family
    if family == "softmax":
        length = sample.input.shape[sample.args[0]] if sample.input.dim() else 1
        return softmax_tolerances(eager.dtype, length, log=name == "log_softmax")
    if name == _ATTENTION:
        options = {key: value for key, value in sample.kwargs.items() if key != "dropout_p"}
        _, rounding = rounding_of(Call(sample.input, *sample.args, **options))
        return {"atol": 1e-5 + (rounding.max().item() if eager.numel() else 0)}
    if family == "dense" and eager.numel():
        ones, sizes = (mapped(_widened(sample), form) for form in (torch.ones_like, torch.abs))
        for positive in (ones, sizes):
            positive.kwargs.update({key: 1 for key in ("alpha", "beta") if key in sample.kwargs})
        length, magnitude = (invoke(info.op, values).max().item() for values in (ones, sizes))
        return {"atol": 1e-5 + (length + 2) * 2.0**-24 * magnitude}
    return {}


def _check(info, sample):
    """Runs a sample in every form: as it is, into a destination, and in place."""
    if sample.kwargs.get("antialias") and sample.input.dtype in (torch.float16, torch.bfloat16):
        assert _raised(ours(info), sample) is _raised(info.op, sample)  # torch may lack it
        return
    # Some samples ask for inplace=True.
    eager = invoke(info.op, mapped(sample, torch.clone) if _overwrites(sample) else sample)
    exact, tolerances = None, {}
    if eager.is_floating_point() and not any(x.is_complex() for x in opinfo.tensors_of(sample)):
        exact, tolerances = invoke(info.op, _widened(sample)), _tolerances(info, sample, eager)
    if name_of(info) == "interpolate" and eager.dtype in (torch.float16, torch.bfloat16):
        exact = invoke(info.op, mapped(sample, torch.Tensor.float))  # positions are float32
    function = ours(info)
    if sample.kwargs.get("dropout_p"):
        function = functools.partial(wrapper_set_seed, function)  # as the OpInfo's own has it
    if _overwrites(sample):
        assert_matches(invoke(function, mapped(sample, torch.clone)), eager, exact, **tolerances)
        return
    plain = invoke(function, sample)
    assert_matches(plain, eager, exact, **tolerances)

    destinations = []
    if "out" in inspect.signature(function).parameters:
        poison = math.nan if eager.is_floating_point() else 1
        gapped = torch.full((*eager.shape, 2), poison, dtype=eager.dtype)[..., 0]
        for out in (torch.full_like(eager, poison), gapped, eager.new_empty(0)):
            destinations.append((out, invoke(function, sample, out=out)))
    if ours(info, "_") and torch.is_tensor(sample.input):
        out = sample.input.clone()
        arguments = (out, *sample.args)
        if (out.shape, out.dtype) == (eager.shape, eager.dtype):
            destinations.append((out, ours(info, "_")(*arguments, **sample.kwargs)))
        elif out.shape != eager.shape or not torch.can_cast(eager.dtype, out.dtype):
            with pytest.raises(primcache.InplaceError):
                ours(info, "_")(*arguments, **sample.kwargs)
            assert_same_bits(out, sample.input)
    for out, returned in destinations:
        assert returned is out
        if not are_surely_equal(out, plain):
            assert_matches(out, eager, exact, **tolerances, check_format=False)


def _overwrites(sample):
    return sample.kwargs.get("inplace", False)


@pytest.mark.heavy
@pytest.mark.parametrize(("info", "dtype", "route"), list(_cases()))
def test_reference_inputs(info, dtype, route):
    samples = opinfo.samples_of(info, "reference_inputs", dtype)
    samples += [
        sample.noncontiguous() for sample in opinfo.samples_of(info, "sample_inputs", dtype)
    ]
    assert samples
    with on_route(route):
        for sample in samples:
            try:
                _check(info, sample)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{sample.summary()}") from error


@pytest.mark.parametrize("info", [info for info in INFOS if info.error_inputs_func], ids=label)
def test_error_inputs(info):
    for error in info.error_inputs("cpu"):
        with pytest.raises(error.error_type):
            invoke(ours(info), error.sample_input)


@pytest.mark.parametrize("info", INFOS, ids=label)
def test_a_dtype_that_torch_refuses_is_refused(info):
    for dtype in {torch.bool, torch.int64, torch.complex64} - info.supported_dtypes("cpu"):
        for sample in _refused_samples(info, dtype):
            assert _raised(ours(info), sample) is _raised(info.op, sample), sample.summary()


def _refused_samples(info, dtype):
    if name_of(info) not in _ON_IMAGES:
        return opinfo.samples_of(info, "sample_inputs", dtype)
    # These have very many, and torch can't make all of them in such a dtype.
    first = itertools.islice(info.sample_inputs_func(info, "cpu", torch.float32, False), 8)
    return [mapped(sample, lambda tensor: tensor.to(dtype)) for sample in first]


def _raised(function, sample):
    try:
        invoke(function, sample)
    except (RuntimeError, TypeError, ValueError) as error:
        return type(error)
    return None


def test_every_operator_has_an_opinfo():
    assert {name_of(info) for info in INFOS} == set(PUBLIC)


@pytest.mark.heavy
@pytest.mark.parametrize("route", ["onednn", "fastest"])
def test_most_float32_samples_run_a_plan(route):
    """``pytest -s`` shows the count."""
    with on_route(route), primcache.record() as recording:
        for info in INFOS:
            if torch.float32 not in info.supported_dtypes("cpu"):
                continue
            is_aside = name_of(info) in (*NOT_IN_ONEDNN, *_ON_IMAGES) or "transpose" in info.name
            if route == "onednn" and is_aside:
                continue
            for sample in opinfo.samples_of(info, "reference_inputs", torch.float32):
                is_empty = not all(tensor.numel() for tensor in opinfo.tensors_of(sample))
                if not is_empty and sample.kwargs.get("rounding_mode") is None:
                    invoke(ours(info), sample)
    ran = sum(event.outcome != "fallback" for event in recording.events)
    print(f"{ran} of {len(recording.events)} non-empty float32 samples ran a plan")
    assert ran >= 0.8 * len(recording.events) > 0
