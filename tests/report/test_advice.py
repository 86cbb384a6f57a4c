"""Each finding on real calls goes once its advice is followed, and building never goes unsaid."""

import itertools
from functools import partial

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support.processes import run_python
from support.verbose_logs import call, conv, kinds, onednn_log, only, read_log
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import primcache
from primcache import report
from primcache.cli import main
from primcache.core import binding, library

LENGTHS = range(8, 48)
"""More than the plans that are kept beside the LRU."""


def figures_of(work, *arguments):
    with primcache.record() as recording:
        work(*arguments)
    return recording.report().to_dict()


def sweep(operator, passes=3, lengths=LENGTHS):
    for length in list(lengths) * passes:
        operator(torch.zeros(2, length))


@pytest.mark.parametrize(
    ("kind", "settings", "operator"),
    [
        ("inplace-bypass", {}, primcache.softmax_),
        ("inplace-bypass", {"bypass_inplace": "ops"}, primcache.softmax),
        ("dynamic-bypass", {"bypass_dynamic": "always"}, primcache.softmax),
        ("cache-disabled", {"capacity": 0}, primcache.softmax),
    ],
)
def test_the_named_setting_ends_the_builds_of_a_bypass(kind, settings, operator):
    primcache.configure(route="onednn", **settings)
    figures = figures_of(sweep, operator)
    finding = only(figures, kind)
    assert figures["caches"][0]["warm_up"] == "continuing"
    assert finding["setting"] in finding["advice"]
    assert finding["sites"][0].startswith(__file__)

    name, value = finding["setting"].removeprefix("PRIMCACHE_").lower(), finding["value"]
    primcache.configure(**{name: int(value) if value.isdigit() else value})
    assert kind not in kinds(figures_of(sweep, operator))
    warm = figures_of(sweep, operator)
    assert (kinds(warm), warm["primcache"]["create_ms"]) == ([], 0)


def test_inplace_calls_that_build_nothing_again_need_no_advice():
    figures = figures_of(sweep, primcache.softmax_)
    assert (kinds(figures), figures["caches"][0]["warm_up"]) == ([], "settled")
    primcache.configure(route="onednn")
    assert kinds(figures_of(sweep, primcache.softmax_, 9, [8, 9])) == []


def test_padding_ends_inplace_shapes_that_never_return():
    primcache.configure(route="onednn")
    assert "pad" in only(figures_of(sweep, primcache.softmax_, 1), "dynamic-shape")["advice"]
    padded = [-(-length // 16) * 16 for length in LENGTHS]
    assert kinds(figures_of(sweep, primcache.softmax_, 1, padded)) == []


def test_finite_operands_end_repairs():
    primcache.configure(route="onednn")
    values = torch.tensor([torch.nan, 1.0])
    figures = figures_of(primcache.relu, values)
    assert only(figures, "repairs")["calls"] == figures["primcache"]["repairs"] == 1
    assert kinds(figures_of(primcache.relu, values.nan_to_num())) == []


def test_keeping_a_packed_weight_ends_repacking():
    def serve(weight):
        for _ in range(5):
            primcache.linear(torch.zeros(3, 64), primcache.pack(weight))

    assert only(figures_of(serve, torch.ones(64, 64)), "repacking")["reason"] == "snapshot"
    assert kinds(figures_of(serve, primcache.pack(torch.ones(64, 64)))) == []


@torch.no_grad()
def test_steady_weights_end_repacking_and_so_does_restoring():
    model = primcache.optimize(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).eval())

    def serve(is_changing):
        for _ in range(12):
            if is_changing:
                model[0].weight.add_(1)
            model(torch.zeros(3, 64))

    assert kinds(figures_of(serve, False)) == []
    assert only(figures_of(serve, True), "repacking")["reason"] == "changed"
    assert kinds(figures_of(serve, False)) == []
    primcache.restore(model)
    assert kinds(figures_of(serve, True)) == []


def test_a_copy_for_each_format_ends_repacking():
    def serve(weights):
        for groups, weight in list(enumerate(weights, 1)) * 3:
            primcache.conv2d(torch.zeros(1, 64 * groups, 8, 8), weight, groups=groups)

    shared, first, second = (primcache.pack(torch.ones(64, 64, 3, 3)) for _ in range(3))
    assert only(figures_of(serve, [shared, shared]), "repacking")["reason"] == "format"
    assert "repacking" not in kinds(figures_of(serve, [first, second]))


def test_packing_ends_the_rearranging_of_a_plain_weight():
    def serve(weight, side=5):
        for _ in range(3):
            primcache.conv2d(torch.zeros(1, weight.shape[1], side, side), weight)

    weight = torch.ones(96, 96, 3, 3)
    assert only(figures_of(serve, weight), "plain-weights")["sites"][0].startswith(__file__)
    assert kinds(figures_of(serve, primcache.pack(weight))) == []
    assert kinds(figures_of(serve, weight, 20)) == []
    assert kinds(figures_of(serve, torch.ones(256, 256, 1, 1))) == []


def test_a_few_batch_sizes_end_a_dynamic_shape():
    def serve(batches):
        for batch in batches:
            primcache.conv1d(torch.zeros(batch, 8, 8), torch.ones(8, 8, 3))

    assert "powers of two" in only(figures_of(serve, range(2, 33)), "dynamic-shape")["advice"]
    primcache.clear()
    padded = [1 << (batch - 1).bit_length() for batch in range(2, 33)]
    assert kinds(figures_of(serve, padded * 2)) == []


def test_warming_up_ends_the_cost_of_sizes_that_recur():
    primcache.configure(route="onednn")
    events = [call("miss", "shape", length=length, create_ms=50.0) for length in LENGTHS]
    events += [call("hit", length=length) for length in LENGTHS] * 2
    assert "warming_up" in only(report.from_events(events).to_dict(), "dynamic-shape")["advice"]
    with primcache.warming_up():
        sweep(primcache.softmax, 1)
    warm = figures_of(sweep, primcache.softmax)
    assert (kinds(warm), warm["primcache"]["hits"]) == ([], 3 * len(LENGTHS))


def test_a_larger_capacity_ends_evictions_from_before_the_recording():
    primcache.configure(route="onednn", capacity=2)
    serve = partial(sweep, primcache.softmax, 1, range(8, 12))
    serve()
    assert only(figures_of(serve), "thrashing")["advice"].startswith("Raise PRIMCACHE_CAPACITY")
    primcache.configure(capacity=4)
    serve()
    assert kinds(figures_of(serve)) == []


def test_a_recording_without_a_limit_omits_no_calls():
    def figures(limit):
        with primcache.record(limit=limit) as recording:
            for _ in range(2):
                primcache.relu(torch.ones(2).double())
        return recording.report().to_dict()

    assert "limit=None" in only(figures(1), "omitted-calls")["advice"]
    assert kinds(figures(None)) == ["fallback"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("reason", "spoil", "cure"),
    [
        ("dtype", torch.Tensor.double, torch.Tensor.float),
        ("layout", torch.Tensor.to_sparse, torch.Tensor.to_dense),
        ("layout", lambda x: torch.complex(x, x).conj().imag, torch.Tensor.resolve_neg),
        ("subclass", lambda x: x.as_subclass(Tagged), lambda x: x.as_subclass(torch.Tensor)),
        ("device", lambda x: x.to("meta"), None),
    ],
)
def test_following_the_advice_ends_a_fallback(reason, spoil, cure):
    values = spoil(torch.ones(2, 3))
    assert only(figures_of(primcache.relu, values), "fallback")["reason"] == reason
    cured = figures_of(primcache.relu, cure(values)) if cure else figures_of(torch.relu, values)
    assert kinds(cured) == []


def test_a_smaller_call_ends_the_fallback_for_its_size(monkeypatch):
    monkeypatch.setattr(binding, "MOST_BYTES", 64)
    values = torch.ones(32)
    assert only(figures_of(primcache.relu, values), "fallback")["reason"] == "too-large"
    assert kinds(figures_of(lambda: [primcache.relu(part) for part in values.split(16)])) == []


def test_calling_torch_ends_the_fallback_for_an_unimplemented_case():
    def divide(module):
        module.div(torch.ones(3), 2, rounding_mode="floor")

    assert only(figures_of(divide, primcache), "fallback")["reason"] == "unimplemented"
    assert kinds(figures_of(divide, torch)) == []


def test_the_backend_ends_the_fallback_for_a_tracer():
    def serve(input):
        return primcache.relu(input)

    traced = figures_of(make_fx(serve), torch.ones(3))
    assert only(traced, "fallback")["reason"] == "tracing"
    compiled = figures_of(torch.compile(serve, backend="primcache"), torch.ones(3))
    assert (kinds(compiled), compiled["primcache"]["misses"]) == ([], 1)


@pytest.mark.heavy
def test_a_separate_sum_ends_the_fallback_for_a_reference_kernel():
    program = """
        import torch, primcache
        image, weight, skip = torch.ones(1, 4, 8, 8), torch.ones(4, 4, 3, 3), torch.ones(1, 4, 6, 6)
        for serve in (
            lambda: primcache.conv2d(image, weight, residual=skip),
            lambda: primcache.add(primcache.conv2d(image, weight), skip),
        ):
            with primcache.record() as recording:
                serve()
            print([each["reason"] for each in recording.report().to_dict()["findings"]])
    """
    assert run_python(program, ONEDNN_MAX_CPU_ISA="SSE41").stdout == "['reference-kernel']\n[]\n"


def test_a_library_ends_the_fallback_for_lack_of_one(monkeypatch):
    with monkeypatch.context() as without_library:
        without_library.setattr(library, "loaded", lambda: None)
        finding = only(figures_of(primcache.relu, torch.ones(3)), "fallback")
        assert (finding["reason"], "`primcache doctor`" in finding["advice"]) == (
            "no-library",
            True,
        )
        assert library.HOW_TO_GET_ONE in CliRunner().invoke(main, ["doctor"]).output
    primcache.clear()
    assert kinds(figures_of(primcache.relu, torch.ones(3))) == []


def test_inference_mode_ends_the_fallback_for_a_gradient():
    values = torch.ones(3)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(values, values)
        finding = only(figures_of(primcache.relu, dual), "fallback")
    assert (finding["reason"], "dual_level" in finding["advice"]) == ("autograd", True)
    with torch.inference_mode():
        assert kinds(figures_of(primcache.relu, values)) == []


def test_fixed_arguments_end_a_changing_key():
    def serve(slopes):
        for slope in slopes:
            primcache.leaky_relu(torch.zeros(8), slope)

    primcache.configure(route="onednn")
    assert only(figures_of(serve, [n / 32 for n in range(1, 20)]), "changing-key")
    assert kinds(figures_of(serve, [0.75] * 20)) == []


def in_layouts(is_followed):
    for order in list(itertools.permutations(range(4)))[:20]:
        input = torch.zeros([(2, 3, 4, 5)[dim] for dim in order]).movedim((0, 1, 2, 3), order)
        primcache.softmax(input.contiguous() if is_followed else input)


def in_dtypes(is_followed):
    for dtypes in itertools.product((torch.float32, torch.bfloat16, torch.float16), repeat=2):
        for dtype in (torch.float32, None):
            operands = [torch.zeros(8, dtype=each) for each in dtypes]
            input, mask = (each.float() if is_followed else each for each in operands)
            primcache.softmax(input, dtype=dtype, mask=mask)


def on_thread_counts(is_followed):
    for count in range(1, 12):
        torch.set_num_threads(1 if is_followed else count)
        primcache.softmax(torch.zeros(8))


@pytest.mark.parametrize(
    ("reason", "serve"),
    [("layout", in_layouts), ("dtype", in_dtypes), ("threads", on_thread_counts)],
)
def test_one_form_of_call_ends_a_changing_key(reason, serve):
    assert only(figures_of(serve, False), "changing-key")["reason"] == reason
    primcache.clear()
    assert kinds(figures_of(serve, True)) == []


def test_a_start_up_pass_ends_a_costly_warm_up():
    first = [call("miss", "cold", op=f"op{n}", create_ms=500.0) for n in range(3)]
    later = [call("hit", op=f"op{n}") for n in range(3)] * 100
    assert "warming_up" in only(report.from_events(first + later).to_dict(), "building")["advice"]
    assert kinds(report.from_events(later).to_dict()) == []


def test_fewer_shapes_end_the_building_in_a_long_onednn_log(tmp_path):
    def found(shapes):
        calls = [conv(channels=n // 2 % shapes) for n in range(10_500)]
        log = [line.replace(",0.5", ",50") for line in onednn_log(calls)]
        return kinds(read_log(tmp_path, log).to_dict())

    assert (found(10_500), found(8)) == (["building"], [])


REASONS = [("miss", reason) for reason in ("cold", "shape", "evicted", "layout", "threads")]
REASONS += [("bypass", reason) for reason in ("inplace", "dynamic", "disabled")]
PHASES = st.tuples(
    st.sampled_from([*REASONS, ("hit", None)]),
    st.sampled_from([1, 2, 40, 200]),  # calls
    st.sampled_from([1, 3, 200]),  # sizes
    st.sampled_from([1, 200]),  # operators
    st.sampled_from([0.0, 5.0, 5000.0]),  # milliseconds for a build
)


@given(st.lists(PHASES, min_size=1, max_size=3))
def test_building_that_takes_a_large_share_of_a_long_run_is_a_finding(phases):
    events = [
        call(*kind, length=n % sizes, op=f"op{n % ops}", create_ms=ms if kind[1] else 0.0)
        for kind, calls, sizes, ops, ms in phases
        for n in range(calls)
    ]
    events += [call("hit", create_ms=0.0)] * 200
    building = sum(event.create_ms for event in events)
    is_large = building > (building + sum(event.exec_ms for event in events)) / 4
    figures = report.from_events(events).to_dict()
    if is_large:
        assert sum(finding["cost_ms"] for finding in figures["findings"]) >= building / 4
    else:
        assert "building" not in kinds(figures)
