"""Keeps a name from a model, a file or a log from steering the terminal that shows it."""

from __future__ import annotations


def printable(text: str) -> str:
    """One line, with escapes for control characters and for those that reorder the writing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
