"""Writes the C source of the cffi module: ``python emit_binding.py OUTPUT.c``."""

import re
import sys
from pathlib import Path

import cffi

native = Path(__file__).resolve().parents[1]
builder = cffi.FFI()
for name in re.findall('#include "(.+)"', (native / "python/primcache.h").read_text()):
    builder.cdef(re.sub("(?m)^#.*", "", (native / name).read_text()))
builder.set_source("primcache._native", '#include "python/primcache.h"')
builder.emit_c_code(sys.argv[1])
