"""softmax and log_softmax with ``scale=`` and ``mask=``."""

import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.comparison import assert_matches, bits, bytes_around, softmax_tolerances
from support.outcomes import in_onednn, in_our_kernel, on_route, onednn_runs
from support.pointwise import EVERY_ROUTE, OWN_DTYPES, SOFTMAXES, poisoned

import primcache
from primcache.testing import strategies


def by_torch(name, input, dim=-1, dtype=None, scale=None, mask=None):
    scores = input if scale is None else input * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return getattr(torch, name)(scores, dim, dtype=dtype), scores


def check(actual, name, answer, dim=-1):
    """Against eager, or float64 on the scores that eager's operators give."""
    eager, scores = answer
    length = eager.shape[dim] if eager.dim() else 1
    tolerances = softmax_tolerances(eager.dtype, length, log=name == "log_softmax")
    exact = getattr(torch, name)(scores.double(), dim)
    assert_matches(actual, eager, exact, **tolerances, check_format=False)


def ran(route):
    return in_onednn() if route == "onednn" else in_our_kernel("softmax")


@pytest.mark.parametrize("route", EVERY_ROUTE)
@pytest.mark.parametrize("name", SOFTMAXES)
@given(data=st.data(), form=st.sampled_from(["new", "in place", "out"]))
def test_any_scale_and_mask(name, route, data, form):
    dtypes = [dtype for dtype in OWN_DTYPES if route != "onednn" or onednn_runs(dtype)]
    shape, dtype = data.draw(strategies.shapes(max_rank=4)), data.draw(st.sampled_from(dtypes))
    input = data.draw(strategies.tensors(shape, dtype, special=True, broadcast=form != "in place"))
    mask = data.draw(strategies.tensors(strategies.broadcastable_to(shape), dtype, special=True))
    lowest = mask.masked_fill(mask < 0, torch.finfo(dtype).min)
    masks = [None, mask, mask > -1, lowest, mask.masked_fill(mask < 0, -math.inf), mask.gt(0).int()]
    options = {
        "dim": data.draw(st.integers(-max(len(shape), 1), max(len(shape), 1) - 1)),
        "scale": data.draw(st.sampled_from([None, 0.125, 0.3, -2, 0, 1e30, math.inf])),
        "mask": masks[data.draw(st.integers(0, len(masks) - 1))],
    }
    answer = by_torch(name, input.clone(), **options)
    out = input if form == "in place" else None
    if form == "out":
        out = poisoned(data.draw(strategies.tensors(shape, dtype, broadcast=False)))
    untouched = bits(input) if out is None else bytes_around(out)
    with on_route(route), ran(route):
        if form == "in place":
            actual = getattr(primcache, f"{name}_")(input, **options)
        else:
            actual = getattr(primcache, name)(input, **options, out=out)
    check(actual, name, answer, options["dim"])
    assert actual.is_contiguous() if out is None else actual is out
    assert torch.equal(bits(input) if out is None else bytes_around(out), untouched)


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_a_boolean_mask_hides_special_values_and_an_empty_row_is_nan(route):
    scores = torch.tensor([[0.0, math.nan, 0.0], [math.inf, 0.0, 0.0], [1.0, 2.0, 3.0]])
    keep = torch.tensor([[1, 0, 1], [0, 0, 1], [0, 0, 0]]).bool()
    with on_route(route), ran(route):
        actual = primcache.softmax(scores, scale=2.0, mask=keep)
    assert actual[:2].tolist() == [[0.5, 0, 0.5], [0, 0, 1]]
    assert actual[2].isnan().all()


@pytest.mark.parametrize("route", EVERY_ROUTE)
def test_attention_scores_with_a_slice_of_a_causal_mask(route):
    causal = torch.ones(1, 1, 300, 300).tril().log()
    for length in (5, 64, 131):
        scores, mask = torch.randn(2, 6, length, length) * 8, causal[..., :length, :length]
        with on_route(route), ran(route):
            actual = primcache.softmax(scores, scale=0.125, mask=mask)
        check(actual, "softmax", by_torch("softmax", scores, scale=0.125, mask=mask))


@pytest.mark.parametrize("route", ["fastest", "onednn"])
def test_the_scale_is_data(route):
    scores = torch.randn(4, 9)
    with on_route(route), primcache.record() as recording:
        for scale in (0.5, 3.0, 2):
            torch.testing.assert_close(
                primcache.softmax(scores, scale=scale), (scores * scale).softmax(-1)
            )
    assert [event.outcome for event in recording.events] == ["miss", "hit", "hit"]


@pytest.mark.parametrize("route", ["fastest", "onednn"])
@pytest.mark.parametrize("part", [slice(None), 0, slice(1, 2)])
def test_the_mask_may_overlap_the_destination(route, part):
    scores = torch.randn(4, 9)
    answer = by_torch("softmax", scores.clone(), scale=0.5, mask=scores[part].clone())
    with on_route(route), ran(route):
        primcache.softmax_(scores, scale=0.5, mask=scores[part])
    check(scores, "softmax", answer)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_dtypes_follow_the_formula(narrow):
    scores, mask = torch.randn(4, 9).to(narrow), torch.randn(9)
    for options in (
        {"mask": mask},
        {"mask": mask[0]},
        {"mask": mask.to(narrow), "dtype": torch.float32},
    ):
        with in_our_kernel("softmax"):
            actual = primcache.softmax(scores, scale=0.3, **options)
        check(actual, "softmax", by_torch("softmax", scores, scale=0.3, **options))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mask": torch.ones(9).double()}, "dtype"),
        ({"scale": 0.3, "dtype": torch.bfloat16}, "unimplemented"),
        ({"scale": torch.tensor(0.3)}, "unimplemented"),
    ],
)
def test_what_no_kernel_takes_falls_back(options, reason):
    scores = torch.randn(4, 9)
    with primcache.record() as recording:
        assert torch.equal(
            primcache.softmax(scores, **options), by_torch("softmax", scores, **options)[0]
        )
    assert [event.reason for event in recording.events] == [reason]


@pytest.mark.parametrize("route", ["fastest", "onednn"])
def test_a_mask_that_does_not_fit_is_refused(route):
    scores = torch.ones(4, 9)
    with on_route(route):
        primcache.softmax_(torch.ones(4, 8), mask=torch.ones(8))
        for mask in (torch.ones(8), torch.ones(2, 4, 9), torch.ones(1, 1, 9).bool()):
            with pytest.raises(RuntimeError, match=r"broadcasts to .*\(4, 9\), got \("):
                primcache.softmax_(scores, mask=mask)
        with pytest.raises(TypeError, match="tensor as mask, got float"):
            primcache.softmax_(scores, scale=2.0, mask=1.0)
    assert scores.eq(1).all()


@pytest.mark.parametrize("suffix", ["", "_"])
@pytest.mark.parametrize("kind", ["boolean", "additive", "learnt scale"])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_gradients(name, kind, suffix):
    input, bias, factor = (torch.randn(size, requires_grad=True) for size in ((3, 5), (5,), ()))
    keep, weights = torch.tensor([1, 0, 1, 1, 0]).bool(), torch.randn(3, 5)
    options = {
        "scale": factor if kind == "learnt scale" else 0.3,
        "mask": keep if kind == "boolean" else bias,
    }
    results = (
        getattr(primcache, name + suffix)(input.clone(), **options),
        by_torch(name, input, **options)[0],
    )
    ours, eager = (
        torch.autograd.grad(result, (input, bias, factor), weights, allow_unused=True)
        for result in results
    )
    torch.testing.assert_close(ours, eager)


class Attend(torch.nn.Module):
    def forward(self, scores, mask):
        return primcache.softmax(scores, scale=scores.shape[-1] ** -0.5, mask=mask)


def exported(module, *inputs):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs), file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    "trace",
    [exported, lambda it, *_: torch.compile(it, backend="aot_eager", fullgraph=True, dynamic=True)],
    ids=["export", "compile"],
)
@pytest.mark.parametrize("mask", [torch.arange(9.0), torch.arange(9) > 2], ids=["float", "bool"])
def test_tracers_keep_it_in_one_call(trace, mask):
    scores = torch.randn(4, 9, requires_grad=True)
    traced = trace(Attend(), scores, mask)
    traced(scores, mask)
    with in_our_kernel("softmax"):
        actual = traced(scores, mask)
    expected = by_torch("softmax", scores, scale=1 / 3, mask=mask)[0]
    gradients = (torch.autograd.grad(each.square().sum(), scores) for each in (actual, expected))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*gradients)
