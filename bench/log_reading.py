"""How fast is a long log read, and does memory follow its distinct keys rather than its length?

python -m bench.log_reading
"""

from __future__ import annotations

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from primcache.observe.events import Event, format_line

LIMIT_SECONDS_PER_MILLION = 10.0
LIMIT_MEMORY_GROWTH = 1.1

# The peak is read in the child itself: getrusage's would start from this process's own.
_COMMAND = """
import sys
from primcache.cli import main
main(["report", "--format", "json", sys.argv[1]], standalone_mode=False)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(peak.split()[1], file=sys.stderr)
"""


def onednn_lines(keys: int) -> Iterator[str]:
    """Convolutions at a cycle of `keys` widths, the order that is hardest to replay."""
    for call in itertools.count():
        width = 8 + call % keys
        body = (
            "cpu,convolution,jit:avx2,forward_inference,src:f32:a:blocked:aBcd8b::f0 "
            "wei:f32:a:blocked:ABcd8b8a::f0 bia:undef::undef::: dst:f32:a:blocked:aBcd8b::f0,"
            "attr-scratchpad:user,alg:convolution_direct,"
            f"mb1_ic64oc64_ih56oh56kh3sh1dh0ph1_iw{width}ow{width}kw3sw1dw0pw1"
        )
        for operation in ("create:cache_miss" if call < keys else "create:cache_hit", "exec"):
            stamp = f"{1.7e12 + call:.6f}"
            yield f"onednn_verbose,v1,{stamp},primitive,{operation},{body},0.{call % 9973}\n"


def primcache_lines(keys: int) -> Iterator[str]:
    for call in itertools.count():
        length = 8 + call % keys
        event = Event(
            "softmax",
            "miss" if call < keys else "hit",
            "shape" if call < keys else None,
            impl="jit:avx2",
            site="/app/model.py:12",
            operands=f"input:float32:4x{length}x64:abc",
            key=f"{length:016x}",
        )
        yield format_line(f"create:cache_{event.outcome}", event, 123, 0.01)
        yield format_line("exec", event, 123, 0.1)


def measure(make: Callable[[int], Iterator[str]], lines: int, keys: int) -> tuple[float, float]:
    """Seconds and peak megabytes of the whole command, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "verbose.log")
        with path.open("w") as log:
            log.writelines(itertools.islice(make(keys), lines))
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-c", _COMMAND, path], capture_output=True, check=True
        )
        seconds = time.perf_counter() - start
    figures = json.loads(done.stdout)
    executions = (figures["onednn"] or figures["primcache"])["executions"]
    if executions != lines // 2:
        sys.exit(f"expected {lines // 2} executions in the report, got {executions}")
    megabytes = int(done.stderr) / 1024
    print(f"{make.__name__:16}{lines:>11,}{keys:>8,}{seconds:>9.2f}{megabytes:>9.1f}", flush=True)
    return seconds, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    lines = parser.parse_args().lines
    print(f"{'log':16}{'lines':>11}{'keys':>8}{'seconds':>9}{'peak MB':>9}")
    failures = []
    for make in (onednn_lines, primcache_lines):
        _, short_megabytes = measure(make, lines // 10, 1_000)
        seconds, megabytes = measure(make, lines, 1_000)
        many_keys_seconds, _ = measure(make, lines, 50_000)
        if max(seconds, many_keys_seconds) > LIMIT_SECONDS_PER_MILLION * lines / 1e6:
            failures.append(f"{make.__name__}: over {LIMIT_SECONDS_PER_MILLION} s a million lines")
        if megabytes > short_megabytes * LIMIT_MEMORY_GROWTH:
            failures.append(f"{make.__name__}: memory grew with the number of lines")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
