"""Writes verbose logs in every dialect that has a cache, with a real LRU deciding what hits."""

from collections import OrderedDict

from primcache import report
from primcache.observe.events import LINE_EVENTS, Event, format_line

BUILD_MS, HIT_MS, EXEC_MS = 0.5, 0.015625, 2.25

# The text before the operation, and the header.
DIALECTS = {
    "1.5": ("dnnl_verbose,{stamp}", "dnnl_verbose,info,oneDNN v1.5.0 (commit 0)"),
    "3.2": ("onednn_verbose,{stamp}", "onednn_verbose,info,oneDNN v3.2.0 (commit 0)"),
    "3.5": ("onednn_verbose,{stamp}primitive,", "onednn_verbose,info,oneDNN v3.5.3 (commit 0)"),
    "3.12": ("onednn_verbose,v1,{stamp}primitive,", "onednn_verbose,v1,info,oneDNN v3.12.0 (c 0)"),
}


def conv(width=32, *, height=32, batch=1, channels=16, impl="jit:avx2", kind="forward_inference"):
    return (
        f"cpu,convolution,{impl},{kind},src:f32:a:blocked:aBcd8b::f0 wei:f32:a:blocked:ABcd8b8a::f0"
        " dst:f32:a:blocked:aBcd8b::f0,attr-post-ops:eltwise_relu:0.25,alg:convolution_direct,"
        f"mb{batch}_ic{channels}oc32_ih{height}oh{height}kh3sh1dh0ph1_iw{width}ow{width}kw3sw1dw0pw1"
    )


def reorder(shape, source="abcd", target="aBcd8b"):
    layouts = f"src:f32::blocked:{source}::f0 dst:f32::blocked:{target}::f0"
    return f"cpu,reorder,jit:uni,undef,{layouts},,,{shape}"


def relu(shape):
    return f"cpu,eltwise,jit:avx2,forward_inference,data:f32::blocked:a::f0,,alg:relu,{shape}"


def matmul(problem):
    return f"cpu,matmul,gemm:jit,undef,src:f32::blocked:ab::f0 wei:f32::blocked:ab::f0,,,{problem}"


def network(size):
    """One pass of a model with many layers, some alike, over an image of `size`."""
    for stage in range(4):
        side = size >> stage
        for block in (0, 1, 2, 2):
            channels = (16 << stage) + block
            yield conv(side, height=side, channels=channels)
            yield relu(f"1x{channels}x{side}x{side}")


def onednn_log(calls, *, dialect="3.12", capacity=1024, level=2, header=True, stamp=""):
    start, first = DIALECTS[dialect]
    start = start.format(stamp=stamp)
    lines = [first] if header else []
    cache = OrderedDict()
    for body in calls:
        lookup = f"hit,{body},{HIT_MS}" if body in cache else f"miss,{body},{BUILD_MS}"
        cache[body] = None
        cache.move_to_end(body)
        if len(cache) > capacity:
            cache.popitem(last=False)
        if level == 2:
            lines.append(f"{start}create:cache_{lookup}")
        lines.append(f"{start}exec,{body},{EXEC_MS}")
    return lines


def call(outcome, reason=None, *, length=8, op="softmax", **fields):
    defaults = {
        "site": "/app/model.py:12",
        "operands": f"input:float32:4x{length}x64:abc",
        "key": "" if outcome == "fallback" else f"{op}{length}",
        "create_ms": {"hit": HIT_MS, "fallback": 0}.get(outcome, BUILD_MS),
        "exec_ms": EXEC_MS,
    }
    return Event(op, outcome, reason, **defaults | fields)


def primcache_log(events, *, pid=7, level=2):
    lines = [
        "primcache_verbose,v1,info,primcache v0.1.0,oneDNN v3.2.0,torch v2.13.0,isa:avx2,"
        f"capacity:1024,level:{level},pid:{pid}"
    ]
    for event in events:
        if event.outcome == "fallback":
            lines.append(format_line("fallback", event, pid, event.exec_ms))
            continue
        if level == 2 or event.outcome != "hit":
            lines.append(format_line(LINE_EVENTS[event.outcome], event, pid, event.create_ms))
        if level == 2:
            lines.append(format_line("exec", event, pid, event.exec_ms))
    return [line.rstrip("\n") for line in lines]


def as_bytes(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def read_log(folder, *logs):
    """The report on one file for each of `logs`, given as bytes or as lines."""
    paths = [folder / f"{number}.log" for number in range(len(logs))]
    for path, log in zip(paths, logs, strict=True):
        path.write_bytes(log if isinstance(log, bytes) else as_bytes(log))
    return report.read(*paths)


def kinds(figures):
    return [finding["kind"] for finding in figures["findings"]]


def only(figures, kind):
    """The one finding of `kind`."""
    assert kinds(figures).count(kind) == 1, figures["findings"]
    return figures["findings"][kinds(figures).index(kind)]
