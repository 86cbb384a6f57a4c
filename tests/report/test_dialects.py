import pytest
from support.verbose_logs import (
    BUILD_MS,
    DIALECTS,
    EXEC_MS,
    HIT_MS,
    call,
    conv,
    kinds,
    onednn_log,
    only,
    primcache_log,
    read_log,
)

from primcache import report
from primcache.observe.events import format_line


@pytest.mark.parametrize("stamp", ["", "1700000000000.250000,"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_totals(tmp_path, dialect, stamp):
    log = onednn_log([conv(8), conv(9), conv(8)], dialect=dialect, stamp=stamp)
    figures = read_log(tmp_path, log).to_dict()
    totals = figures["onednn"]
    assert (totals["hits"], totals["misses"], totals["executions"]) == (1, 2, 3)
    assert (totals["create_ms"], totals["exec_ms"]) == (2 * BUILD_MS + HIT_MS, 3 * EXEC_MS)
    assert (figures["version"], figures["primcache"], figures["unreadable_lines"]) == (1, None, 0)
    (cache,) = figures["caches"]
    assert cache["name"].startswith(f"oneDNN {dialect}.")


def test_version_0_has_no_engine_and_no_cache(tmp_path):
    body = "eltwise,jit:avx2,forward_inference,fdata:nchw,alg:eltwise_relu,mb1ic8ih4iw4"
    log = [f"mkldnn_verbose,create,{body},0.5", f"mkldnn_verbose,exec,{body},1,25"] * 3
    figures = read_log(tmp_path, log).to_dict()
    assert (figures["onednn"]["repeated_misses"], figures["onednn"]["exec_ms"]) == (2, 3.75)
    assert "no primitive cache" in only(figures, "repeated-builds")["advice"]


def test_partial_hits_and_nested_creations_are_counted_apart(tmp_path):
    body = conv().replace("cpu", "gpu:1")
    operations = ["create_nested:cache_miss", "create:kernel_cache_hit", "create:from_cache_blob"]
    log = [f"onednn_verbose,v1,primitive,{operation},{body},4" for operation in operations]
    totals = read_log(tmp_path, log).to_dict()["onednn"]
    assert (totals["hits"], totals["partial_hits"], totals["misses"]) == (0, 2, 0)
    assert (totals["nested_creations"], totals["create_ms"]) == (1, 8)


def test_remarks_are_neither_creations_nor_executions(tmp_path):
    remarks = [
        "primitive,create:dispatch,matmul,cpu,matmul,brg:avx512,undef,,,,2x2:2x2,no isa,a.cpp:9",
        "primitive,create:check,matmul,bad rank,a.cpp:9",
        "primitive,exec:check,primitive,unused argument (80),a.cpp:9",
        f"primitive,exec:external,{conv()},3.5",
        "primitive,warning,something",
        "info,gpu,engine,0,name:Arc",
        "common,error,runtime,out of memory",
    ]
    figures = read_log(tmp_path, [f"onednn_verbose,v1,{text}" for text in remarks]).to_dict()
    assert figures["unreadable_lines"] == figures["onednn"]["executions"] == 0
    assert figures["onednn"]["create_ms"] == 0
    assert figures["notes"] == ["oneDNN printed 1 error. The first: runtime,out of memory"]


def test_graph_time_is_not_added_to_its_primitives(tmp_path):
    body = "cpu,100002,sdp,matmul;softmax,,in0_f32:0:strided:1x8,fpm:strict,sdp_t,dnnl_backend"
    log = onednn_log([conv()]) + [
        f"onednn_verbose,v1,graph,{operation},{body},{ms}"
        for operation, ms in [("compile:cache_miss", 3), ("compile:cache_hit", 1), ("exec", "2,5")]
    ]
    totals = read_log(tmp_path, log).to_dict()["onednn"]
    assert totals["exec_ms"] == EXEC_MS
    assert totals["graph"] == {
        "hits": 1,
        "misses": 1,
        "executions": 1,
        "compile_ms": 4,
        "exec_ms": 2.5,
    }


def test_two_libraries_in_one_log_have_a_cache_each(tmp_path):
    calls = [conv()] * 9
    log = onednn_log(calls) + onednn_log(calls, dialect="3.2") + primcache_log([call("hit")])
    figures = read_log(tmp_path, log).to_dict()
    names = [cache["name"] for cache in figures["caches"]]
    assert names == ["primcache 0.1.0", "oneDNN 3.12.0", "oneDNN 3.2.0 under primcache"]
    assert (figures["onednn"]["misses"], figures["onednn"]["repeated_misses"]) == (2, 0)
    assert kinds(figures) == []


def test_primcache_lines_and_events_give_the_same_report(tmp_path):
    events = [
        call("miss", "cold", evictions=1),
        call("hit"),
        call("bypass", "inplace"),
        call("fallback", "dtype", detail="a, b: 100%", site="/a,b.py:3"),
    ]
    log = [*primcache_log(events), format_line("evict", call("hit", length=3), 7, 0).rstrip()]
    logged, recorded = read_log(tmp_path, log).to_dict(), report.from_events(events).to_dict()
    assert logged["primcache"] == recorded["primcache"]
    counted = ("hits", "misses", "bypasses", "fallbacks", "evictions")
    assert [logged["primcache"][name] for name in counted] == [1] * 5
    assert logged["onednn"] is None
    assert only(logged, "fallback")["sites"] == ["/a,b.py:3"]
    assert "a, b: 100%" in only(recorded, "fallback")["summary"]


def test_an_empty_recording_says_so():
    assert str(report.from_events([])) == "No operator was called."


def test_read_needs_a_path():
    with pytest.raises(TypeError, match="at least one path"):
        report.read()
