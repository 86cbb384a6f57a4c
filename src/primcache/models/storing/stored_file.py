"""A safetensors file of aligned tensors and a description, with a version and checksums."""

from __future__ import annotations

import ctypes
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import safetensors
import torch
from torch import Tensor
from xxhash import xxh3_64

from primcache.pytorch import compat

_FORMAT_VERSION = "1"
_VERSION, _MODEL, _CHECKSUMS = "primcache_format_version", "primcache_model", "primcache_checksums"

_ALIGNMENT = 64
"""A cache line, and what torch's allocator gives. Some of torch's kernels round by alignment."""
_PADDING = ".padding."
"""The format allows no gaps, so these are tensors too. No module's tensor starts with a dot."""
_CHUNK_BYTES = 1 << 18
_TABLE_PIECE_BYTES = 1 << 16
"""Linux caches a file in pieces as large as the writes or the read-ahead that brought it in, up to
2 MiB, and one touch makes a whole piece resident. This is the least that a touch maps anyway."""

DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def write(path: Path, description: object, tensors: Mapping[str, Tensor]) -> None:
    """Replaces the file at once, so whoever has the old one mapped keeps it.

    The library's own writer can't align tensors.
    """
    text = json.dumps(description)
    checksums = {_MODEL: xxh3_64(text.encode()).hexdigest()}
    header: dict[str, Any] = {}
    parts, end = [], 0
    for name, tensor in tensors.items():
        padding = torch.zeros(-tensor.nbytes % _ALIGNMENT, dtype=torch.uint8, device="cpu")
        for key, part in ((name, tensor), (_PADDING + name, padding))[: 2 if len(padding) else 1]:
            checksum = _checksum_for(part)
            checksum.update(_bytes_of(part))
            checksums[key] = checksum.hexdigest()
            start, end = end, end + part.nbytes
            form = {"dtype": DTYPES[part.dtype], "shape": part.shape}
            header[key] = form | {"data_offsets": (start, end)}
            parts.append(part)
    metadata = {_VERSION: _FORMAT_VERSION, _MODEL: text, _CHECKSUMS: json.dumps(checksums)}
    encoded = json.dumps({"__metadata__": metadata} | header, separators=(",", ":")).encode()
    encoded += b" " * (-(8 + len(encoded)) % _ALIGNMENT)

    path = path.resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"expected the path of a regular file, got {str(path)!r}")
    draft = path.with_name(f".primcache-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():  # first, so that a private model is never open to others
                shutil.copymode(path, draft)
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            file.writelines(piece for part in parts for piece in _pieces_of(part))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.filename == str(draft):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    """The description and the mapped tensors. Raises `ValueError` unless both are as written."""
    with path.open("rb") as file:
        try:
            # By descriptor, since a save may replace the file in between.
            with safetensors.safe_open(f"/dev/fd/{file.fileno()}", "pt") as opened:
                text, checksums = _texts_in(opened.metadata() or {})
                tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
        except (safetensors.SafetensorError, RuntimeError, TypeError) as error:
            raise ValueError(f"expected a whole safetensors file, got: {error}") from None
        _verify("its description", checksums.pop(_MODEL, None), xxh3_64(text.encode()))
        for name in checksums.keys() - tensors.keys():
            raise ValueError(f"the file is damaged: expected a tensor {name!r}, got none")
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        _cache_tables(file, tensors.values())
        for name, tensor in tensors.items():
            _verify(repr(name), checksums.get(name), _checksum_of_next(file, tensor))
    named = {key: _aligned(it) for key, it in tensors.items() if not key.startswith(_PADDING)}
    return _parsed(text), named


def _aligned(tensor: Tensor) -> Tensor:
    """A tool that has rewritten the header, if only to add to the metadata, has moved the data."""
    return tensor.clone() if compat.address(tensor) % _ALIGNMENT else tensor


def _texts_in(metadata: Mapping[str, str]) -> tuple[str, dict[str, Any]]:
    version = metadata.get(_VERSION)
    if version is None:
        raise ValueError(f"expected a file from primcache.save_model, got one with no {_VERSION}")
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"expected a stored model of format {_FORMAT_VERSION}, got format {version}: "
            "upgrade primcache to read it"
        )
    return metadata.get(_MODEL, ""), _parsed(metadata.get(_CHECKSUMS, ""))


def _parsed(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (RecursionError, ValueError):
        value = None
    if not isinstance(value, dict):
        raise ValueError(f"the file is damaged: expected a JSON object, got {text[:40]!r}")
    return value


def _bytes_of(tensor: Tensor) -> Any:
    """Asking torch for them would pass for a write, after which a weight is packed again."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    memory: Any = (ctypes.c_char * dense.nbytes).from_address(compat.address(dense))
    memory.owner = dense
    return memory


def _may_be_a_table(tensor: Tensor) -> bool:
    """Of which a model reads only a few rows. A packed weight has one dimension."""
    return tensor.dim() == 2


def _pieces_of(tensor: Tensor) -> Iterator[memoryview]:
    whole = memoryview(_bytes_of(tensor))
    size = _TABLE_PIECE_BYTES if _may_be_a_table(tensor) else max(1, len(whole))
    return (whole[start : start + size] for start in range(0, len(whole), size))


def _cache_tables(file: IO[bytes], following: Iterable[Tensor]) -> None:
    """Asks for them in small pieces, before read-ahead can bring them in as large ones."""
    start = file.tell()
    for tensor in following:
        if _may_be_a_table(tensor):
            for piece in range(start, start + tensor.nbytes, _TABLE_PIECE_BYTES):
                os.posix_fadvise(file.fileno(), piece, _TABLE_PIECE_BYTES, os.POSIX_FADV_WILLNEED)
        start += tensor.nbytes


def _checksum_for(tensor: Tensor) -> xxh3_64:
    """It covers the dtype and the shape too."""
    return xxh3_64(f"{DTYPES.get(tensor.dtype)} {[*tensor.shape]}".encode())


def _checksum_of_next(file: IO[bytes], tensor: Tensor) -> xxh3_64:
    """Reading through the mapping would make a whole embedding table resident."""
    checksum = _checksum_for(tensor)
    for done in range(0, tensor.nbytes, _CHUNK_BYTES):
        checksum.update(file.read(min(_CHUNK_BYTES, tensor.nbytes - done)))
    return checksum


def _verify(part: str, expected: object, actual: xxh3_64) -> None:
    if actual.hexdigest() != expected:
        raise ValueError(
            f"the file is damaged: expected the checksum {expected} for {part}, "
            f"got {actual.hexdigest()}"
        )
