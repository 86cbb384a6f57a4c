import resource
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def room_for(extra_bytes):
    """During the block, the process's address space can grow by only this much."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(
        resource.RLIMIT_AS, (pages * resource.getpagesize() + extra_bytes, limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
