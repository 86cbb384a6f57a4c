import pytest
from support.verbose_logs import (
    BUILD_MS,
    call,
    conv,
    kinds,
    matmul,
    network,
    onednn_log,
    only,
    primcache_log,
    read_log,
    relu,
)

from primcache import report


def analyse(folder, calls, **options):
    return read_log(folder, onednn_log(calls, **options)).to_dict()


@pytest.mark.parametrize(("passes", "warm_up"), [(1, "too-short"), (2, "settled"), (9, "settled")])
def test_a_model_at_one_size_is_healthy(tmp_path, passes, warm_up):
    figures = analyse(tmp_path, list(network(224)) * passes)
    assert kinds(figures) == []
    assert figures["caches"][0]["warm_up"] == warm_up


def test_a_model_at_changing_sizes_has_one_cause_in_its_inputs_terms(tmp_path):
    figures = analyse(tmp_path, [body for size in (160, 96, 320, 224) for body in network(size)])
    assert kinds(figures) == ["dynamic-shape"]
    finding = figures["findings"][0]
    assert "height from 96 to 320, width from 96 to 320" in finding["summary"]
    assert finding["cost_ms"] == 3 * len(set(network(160))) * BUILD_MS
    assert "Misses go on after warm-up" in figures["verdict"][0]


def test_padding_to_a_few_sizes_removes_the_finding(tmp_path):
    calls = [body for size in (96, 160, 224, 320) * 4 for body in network(size)]
    assert kinds(analyse(tmp_path, calls)) == []


def test_many_sizes_that_all_recur_call_for_warming_up(tmp_path):
    log = onednn_log([conv(width) for width in range(8, 28)] * 3)
    slow_builds = [line.replace(f",{BUILD_MS}", ",50") for line in log]
    assert kinds(read_log(tmp_path, log).to_dict()) == []
    assert "start-up" in only(read_log(tmp_path, slow_builds).to_dict(), "dynamic-shape")["advice"]


def test_a_head_shared_by_a_pyramid_is_not_dynamic(tmp_path):
    heads = [conv(side, height=side, channels=999) for side in (100, 50, 25, 13, 7)]
    assert kinds(analyse(tmp_path, [*network(224), *heads])) == []


def test_flattened_activations_of_a_deep_model_are_not_dynamic(tmp_path):
    layers = [(conv(channels=channels), relu(channels * 1024)) for channels in range(16, 80)]
    assert kinds(analyse(tmp_path, [body for layer in layers for body in layer])) == []


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (conv, "width"),
        (lambda size: conv(batch=size), "batch"),
        (lambda size: matmul(f"{size}x64:64x32"), "rows (M)"),
        (lambda size: matmul(f"1x{size}x64:1x64x32:1x{size}x32"), "rows (M)"),
        (lambda size: matmul(f"12x1x64:12x64x{size}"), "columns (N)"),
        (lambda size: relu(f"1x{size}x768"), "dim 1"),
    ],
)
def test_the_varying_dimension_is_named_with_its_range(tmp_path, body, name):
    finding = only(analyse(tmp_path, map(body, range(10, 30))), "dynamic-shape")
    assert finding["dimensions"] == [{"name": name, "min": 10, "max": 29, "distinct": 20}]


def test_a_run_time_dimension_is_built_once_and_needs_no_advice(tmp_path):
    log = [f"onednn_verbose,create:cache_miss,{matmul('*x64:64x32')},1"]
    log += [f"onednn_verbose,exec,{matmul(f'{rows}x64:64x32')},1" for rows in range(1, 40)]
    assert kinds(read_log(tmp_path, log).to_dict()) == []


def test_a_level_1_log_shows_the_sizes_and_asks_for_level_2(tmp_path):
    figures = analyse(tmp_path, map(conv, range(10, 30)), level=1)
    assert kinds(figures) == ["dynamic-shape", "no-cache-lines"]
    assert figures["caches"][0]["warm_up"] == "unknown"


def test_primcache_speaks_of_the_callers_shapes_and_only_once(tmp_path):
    lengths = range(10, 30)
    log = primcache_log([call("bypass", "dynamic", length=length) for length in lengths])
    log += onednn_log([relu(f"{4 * length}x64") for length in lengths], dialect="3.2")
    finding = only(read_log(tmp_path, log).to_dict(), "dynamic-shape")
    assert "input dim 1 from 10 to 29" in finding["summary"]
    assert (finding["primitive"], finding["sites"]) == ("softmax", ["/app/model.py:12"])


def test_dynamic_calls_that_cost_almost_nothing_are_left_alone():
    events = [call("bypass", "dynamic", op="linear", length=n, create_ms=0.002) for n in range(30)]
    finding = only(report.from_events(events).to_dict(), "dynamic-shape")
    assert finding["advice"].startswith("Leave it")
