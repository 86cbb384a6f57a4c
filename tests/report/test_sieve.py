import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.verbose_logs import call, conv, onednn_log, primcache_log

from primcache.report._sieve import Sieve

VERBOSE = onednn_log([conv()]) + onednn_log([conv()], dialect="1.5") + primcache_log([call("hit")])
MENTIONS = [
    b'{"q":"dnnl_verbose,info,hello","id":7}\n',
    b"dnnl_verbose,info,hello\n",
    b"onednn_verbose, he said\n",
    b"found onednn_verbose,error,disk in 3 files\n",
    b"primcache_verbose,v1,exec,softmax,0.5\n",
    b"onednn_verbose,exec,cpu,convolution,cut short\n",
    *(f'{{"line": "{line}", "id": 7}}\n'.encode() for line in VERBOSE),
    *(f"{line} took too long\n".encode() for line in VERBOSE),
]
OWN = st.binary(max_size=30) | st.sampled_from([*MENTIONS, b"primcache", b"dnnl_verbose,exec,"])


@seed(20250101)
@settings(database=None, deadline=None)
@given(st.lists(OWN | st.sampled_from(VERBOSE)), st.integers(1, 300))
def test_any_split_of_the_stream_gives_the_same_bytes_and_lines(parts, size):
    stream = b"".join(part if isinstance(part, bytes) else f"{part}\n".encode() for part in parts)
    lines = []
    sieve = Sieve(lines.append)
    passed = b"".join(sieve.feed(stream[at : at + size]) for at in range(0, len(stream), size))
    assert passed + sieve.close() == b"".join(part for part in parts if isinstance(part, bytes))
    assert lines == [part for part in parts if isinstance(part, str)]


@pytest.mark.parametrize(
    "own",
    [b"".join(MENTIONS), VERBOSE[1].encode(), b"dnnl_verbose,exec," + b"x," * 99_999 + b"1\n"],
    ids=["mentions", "no newline", "huge"],
)
def test_what_is_no_whole_record_passes_through(own):
    sieve = Sieve(pytest.fail)
    passed = b"".join(sieve.feed(own[at : at + 4096]) for at in range(0, len(own), 4096))
    assert passed + sieve.close() == own


@pytest.mark.parametrize(
    "record",
    [
        "onednn_verbose,v1,info,cpu,runtime:OpenMP,nthr:2",
        "onednn_verbose,info,cpu,isa:Intel AVX-512 with AVX512BW, AVX512VL, and AVX512DQ",
        "onednn_verbose,v1,info,graph,backend,0:dnnl_backend",
        "onednn_verbose,v1,primitive,info,template:operation,engine,exec_time",
        "onednn_verbose,v1,primitive,exec:check,primitive,unused argument (8),src/exec.cpp:76",
        f"onednn_verbose,1700000000000.25,exec,{conv()},9,5e-05",
        "mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nhwc,num:1,2x3x4x5,0.1",
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_each_kind_of_record_is_taken_out(record, ending):
    lines = []
    assert Sieve(lines.append).feed(f"50%{record}{ending}".encode()) == b"50%"
    assert lines == [record]


def test_a_prompt_that_has_a_marker_is_shown_after_a_while():
    sieve = Sieve(pytest.fail)
    assert sieve.feed(b"Look for dnnl_verbose,info? ") == b"Look for "
    assert (sieve.release(0.2), sieve.release(2)) == (b"", b"dnnl_verbose,info? ")
