"""Element types, by torch's names."""

from __future__ import annotations

from typing import NamedTuple


class DType(NamedTuple):
    name: str
    itemsize: int

    def __str__(self) -> str:
        return self.name

    def holds(self, other: DType) -> bool:
        """Whether a kernel of ours can read `other` as this type, with no rounding."""
        return other in FLOATS and self in (other, FLOAT32)


FLOAT32, BFLOAT16, FLOAT16 = DType("float32", 4), DType("bfloat16", 2), DType("float16", 2)
BOOL, UINT8 = DType("bool", 1), DType("uint8", 1)
INT8, INT32 = DType("int8", 1), DType("int32", 4)
HALVES = (BFLOAT16, FLOAT16)
FLOATS = (FLOAT32, BFLOAT16, FLOAT16)
"""The types that plans compute with."""

LARGEST = (2 - 2**-23) * 2.0**127
SMALLEST_NORMAL = 2.0**-126
"""Both are float32's."""
