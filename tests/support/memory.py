import ctypes
import re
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


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("of_arenas", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("of_fast_bins", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("free", ctypes.c_size_t * 2),
    )


def heap_bytes():
    """What glibc's malloc has handed out. Unlike resident memory, it leaves out freed blocks."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    info = mallinfo2()
    return info.mapped + info.allocated


def code_bytes():
    """The size of the executable mappings that no file backs: generated code."""
    maps = Path("/proc/self/maps").read_text()
    spans = re.findall(r"^(\w+)-(\w+) ..x. \w+ \S+ 0 *$", maps, re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
