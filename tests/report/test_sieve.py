from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.verbose_logs import call, conv, onednn_log, primcache_log

from primcache.report._sieve import Sieve

VERBOSE = onednn_log([conv()]) + onednn_log([conv()], dialect="1.5") + primcache_log([call("hit")])
OWN = st.binary(max_size=30) | st.sampled_from([b"onednn_verbose, he said\n", b"primcache", b"o"])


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
