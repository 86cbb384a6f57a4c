"""Gives freed memory back to the system."""

import ctypes


def trim() -> None:
    """glibc keeps the gaps between live blocks for reuse, however ill they fit what comes next."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
