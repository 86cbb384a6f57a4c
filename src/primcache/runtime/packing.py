"""Stored pickles of a `PackedWeight` name ``primcache.runtime.packing._unpickle``."""

from primcache.pytorch.packing import _unpickle as _unpickle
