"""Writes the C source of the cffi module: ``python emit_binding.py OUTPUT.c``."""

import sys
from pathlib import Path

import cffi

header = Path(__file__).with_name("primcache.h").read_text()
builder = cffi.FFI()
builder.cdef("\n".join(line for line in header.splitlines() if not line.startswith("#")))
builder.set_source("primcache._native", '#include "python/primcache.h"')
builder.emit_c_code(sys.argv[1])
