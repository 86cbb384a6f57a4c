import pytest
from support.verbose_logs import (
    EXEC_MS,
    call,
    conv,
    kinds,
    onednn_log,
    only,
    primcache_log,
    read_log,
    reorder,
)

from primcache import report

PACK = reorder("32x16x3x3", target="ABcd8b8a")


def analyse(folder, calls):
    return read_log(folder, onednn_log(calls)).to_dict()


@pytest.mark.parametrize("name", ["ref:any", "ocl:ref:any", "ref_int8:any", "gemm:ref"])
def test_reference_kernels_are_named(tmp_path, name):
    figures = analyse(tmp_path, [conv(impl=name), conv(9, impl=name), conv(impl="jit:prefetch")])
    finding = only(figures, "reference-kernel")
    assert (finding["primitive"], finding["cost_ms"]) == ("convolution", 2 * EXEC_MS)
    assert name in finding["summary"]


def test_weight_reorders_are_told_from_others_and_ranked_by_cost(tmp_path):
    data = reorder("1x16x32x32")
    figures = analyse(tmp_path, [data, PACK, conv(), data] * 5)
    assert kinds(figures) == ["reorders", "weight-reorders"]
    assert [finding["cost_ms"] for finding in figures["findings"]] == [10 * EXEC_MS, 5 * EXEC_MS]
    assert "channels_last" in figures["findings"][0]["advice"]


def test_channels_last_is_advised_only_for_convolutions(tmp_path):
    merged = [reorder("16x1024", "ab", "ba"), conv()] * 5
    ours = read_log(tmp_path, primcache_log([]) + onednn_log(merged, dialect="3.2")).to_dict()
    assert "channels_last" in only(ours, "reorders")["advice"]
    attention = analyse(tmp_path, [reorder("1x12x64x64", "acbd", "abcd")] * 5)
    assert "channels_last" not in only(attention, "reorders")["advice"]


def test_weights_packed_once_for_each_layer_are_fine(tmp_path):
    assert kinds(analyse(tmp_path, [PACK] * 4 + [conv()] * 4 * 3)) == []


def test_training_is_not_told_to_freeze_its_weights(tmp_path):
    figures = analyse(tmp_path, [PACK, conv(), PACK, conv(kind="backward_data")] * 5)
    assert only(figures, "weight-reorders")["advice"].startswith("Training")


def test_every_fallback_gets_advice():
    events = [call("fallback", reason) for reason in ("slower", "dtype", "dtype", "novel")]
    figures = report.from_events(events).to_dict()
    found = [(each["reason"], each["calls"], each["cost_ms"]) for each in figures["findings"]]
    assert found == [("dtype", 2, 2 * EXEC_MS), ("slower", 1, EXEC_MS), ("novel", 1, EXEC_MS)]
    assert figures["primcache"]["fallbacks"] == 4


def test_an_argument_that_keeps_changing_is_found():
    events = [call("miss", "attribute", key=str(n), attributes=f"slope={n}") for n in range(20)]
    assert kinds(report.from_events(events).to_dict()) == ["changing-key"]


def test_a_disabled_cache_is_found():
    assert kinds(report.from_events([call("bypass", "disabled")]).to_dict()) == ["cache-disabled"]
