"""Picks columns out of a packed matrix. ``native/kernels/formats/matrix.hpp`` has its layout."""

from __future__ import annotations

import torch
from torch import Tensor

from primcache.core import native
from primcache.core.dtypes import FLOAT16
from primcache.core.steps import Matrix

_COLUMNS = 16
"""Of a panel."""


def columns_of(matrix: Matrix, panels: Tensor, indices: Tensor) -> Tensor:
    """The bytes of a packed matrix of just these columns, all of which must exist."""
    tail, _ = native.matrix_bytes(matrix)
    count = -(-matrix.columns // _COLUMNS)
    indices = torch.nn.functional.pad(indices, (0, -len(indices) % _COLUMNS))
    unit = torch.int16 if matrix.dtype == FLOAT16 else torch.int32
    lines = panels[:tail].view(unit).view(count, -1, _COLUMNS)
    columns = lines[indices // _COLUMNS, :, indices % _COLUMNS]
    parts = [columns.unflatten(0, (-1, _COLUMNS)).mT]
    if tail < len(panels):
        parts.append(panels[tail:].view(torch.int32).view(-1, count * _COLUMNS)[:, indices])
    return torch.cat([part.flatten().view(torch.uint8) for part in parts])
