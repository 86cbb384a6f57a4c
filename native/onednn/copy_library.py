"""Writes a private copy of onednn-cpu-gomp's library, with its notices: ``copy_library.py FILE``.

One entry of the copy's dynamic section differs: DT_SONAME has become DT_SYMBOLIC. Without that
name, the copy is never taken for anyone else's libdnnl.so.3. With that flag, its calls of its own
functions stay inside it, whatever is in the global scope. Unlike under RTLD_DEEPBIND, it still
gets the process's allocator and OpenMP runtime.
"""

import io
import shutil
import sys
from importlib.metadata import distribution
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_D_TAG

NOTICE = """\
{name} is libdnnl.so.3 of Intel's onednn-cpu-gomp {version}.
primcache has modified it: the DT_SONAME entry of its dynamic section is replaced by DT_SYMBOLIC.
LICENSE and THIRD-PARTY-PROGRAMS, in this folder, give its terms.
"""


def made_private(library: bytes) -> bytes:
    dynamic = next(ELFFile(io.BytesIO(library)).iter_sections("SHT_DYNAMIC"))
    index = [tag["d_tag"] for tag in dynamic.iter_tags()].index("DT_SONAME")
    size = dynamic["sh_entsize"]
    start = dynamic["sh_offset"] + index * size
    symbolic = ENUM_D_TAG["DT_SYMBOLIC"].to_bytes(size, "little")
    return library[:start] + symbolic + library[start + size :]


source = distribution("onednn-cpu-gomp")
files = {file.name: Path(file.locate()) for file in source.files}
copy = Path(sys.argv[1])
copy.parent.mkdir(parents=True, exist_ok=True)
for name in ("LICENSE", "THIRD-PARTY-PROGRAMS"):
    shutil.copyfile(files[name], copy.with_name(name))
copy.with_name("NOTICE").write_text(NOTICE.format(name=copy.name, version=source.version))
copy.unlink(missing_ok=True)  # a running process may have the old one mapped
copy.write_bytes(made_private(files["libdnnl.so.3"].read_bytes()))
