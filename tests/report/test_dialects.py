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
)

from primcache import report
from primcache.observe.events import format_line

# A ReLU over `{n}` rows, in the fields that each release's src/common/verbose.cpp gives it.
RELU_0 = "eltwise,jit:avx2,forward_inference,fdata:nc fdiff:undef,alg:eltwise_relu,mb{n}ic8ih1iw1"
START = "cpu,eltwise,jit:avx2,forward_inference"
RELU_1_0 = START + ",data_f32::blocked:ab:f0,alg:eltwise_relu:0:0,{n}x8"
END = ",,alg:eltwise_relu alpha:0 beta:0,{n}x8"
RELU_1_1 = START + ",data_f32::blocked:ab:f0" + END
RELU_1_5 = START + ",data_f32::blocked:ab:f0 diff_undef::undef::f0" + END
RELU_3_2 = START + ",data_f32::blocked:ab::f0 diff_undef::undef:::" + END
RELU_3_12 = START + ",data:f32::blocked:ab::f0" + END
STAMP = "1700000000000.250000,"

# The marker, the header's text before the version, the text before the operation, and the body.
RELEASES = {
    "0.21.0": ("mkldnn_verbose,", "Intel MKL-DNN", "", RELU_0),
    "1.0.0": ("mkldnn_verbose,", "Intel(R) MKL-DNN", "", RELU_1_0),
    "1.0.4": ("mkldnn_verbose,", "Intel MKL-DNN", "", RELU_1_0),
    "1.1.0": ("dnnl_verbose,", "DNNL", "", RELU_1_1),
    "1.5.0": ("dnnl_verbose,", "oneDNN", "", RELU_1_5),
    "2.1.0": ("dnnl_verbose,", "oneDNN", STAMP, RELU_1_5),
    "2.5.0": ("onednn_verbose,", "oneDNN", "", RELU_1_5),
    "3.2.0": ("onednn_verbose,", "oneDNN", STAMP, RELU_3_2),
    "3.3.0": ("onednn_verbose,", "oneDNN", "primitive,", RELU_3_2),
    "3.5.3": ("onednn_verbose,", "oneDNN", STAMP + "primitive,", RELU_3_2),
    "3.12.0": ("onednn_verbose,v1,", "oneDNN", "primitive,", RELU_3_12),
    "3.12.1": ("onednn_verbose,v1,", "oneDNN", STAMP + "primitive,", RELU_3_12),
}
WITHOUT_A_CACHE = ("0.21.0", "1.0.0", "1.0.4", "1.1.0")


def release_log(release, rows, point="."):
    marker, name, start, body = RELEASES[release]
    log = [f"{marker}info,{name} v{release} (commit 0)"]
    for index, n in enumerate(rows):
        lookup = "create:cache_hit" if n in rows[:index] else "create:cache_miss"
        create = "create" if release in WITHOUT_A_CACHE else lookup
        for operation, ms in (create, "0.5"), ("exec", "2.25"):
            log.append(f"{marker}{start}{operation},{body.format(n=n)},{ms}".replace(".", point))
    return log


@pytest.mark.parametrize("point", ".,")
@pytest.mark.parametrize("release", RELEASES)
def test_every_release_is_read(tmp_path, release, point):
    figures = read_log(tmp_path, release_log(release, [2, 3, 2], point)).to_dict()
    totals = figures["onednn"]
    lookups = (0, 3, 1) if release in WITHOUT_A_CACHE else (1, 2, 0)
    assert (totals["hits"], totals["misses"], totals["repeated_misses"]) == lookups
    assert (totals["executions"], totals["create_ms"], totals["exec_ms"]) == (3, 1.5, 6.75)
    assert (figures["version"], figures["primcache"], figures["notes"]) == (1, None, [])
    assert [cache["name"] for cache in figures["caches"]] == [f"oneDNN {release}"]


@pytest.mark.parametrize("release", RELEASES)
def test_every_release_shows_its_changing_shapes(tmp_path, release):
    figures = read_log(tmp_path, release_log(release, range(100, 300))).to_dict()
    assert kinds(figures) == ["dynamic-shape"]


@pytest.mark.parametrize("release", RELEASES)
def test_a_line_cut_before_its_time_is_unreadable(tmp_path, release):
    *log, last = release_log(release, [2])
    figures = read_log(tmp_path, [*log, last.rpartition(",")[0]]).to_dict()
    assert (figures["onednn"]["executions"], figures["unreadable_lines"]) == (0, 1)


@pytest.mark.parametrize("release", ["1.0.4", "1.1.0"])
def test_early_gpu_executions_have_no_time(tmp_path, release):
    marker, _, _, body = RELEASES[release]
    # A problem of one dimension must not pass for a time.
    line = f"{marker}exec,{body}".replace("cpu", "gpu").replace("{n}x8", "16")
    figures = read_log(tmp_path, [line] * 2).to_dict()
    assert (figures["onednn"]["executions"], figures["onednn"]["exec_ms"]) == (2, 0)
    assert (figures["unreadable_times"], figures["unreadable_lines"]) == (2, 0)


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
