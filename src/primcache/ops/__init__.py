"""The operators: one file a family, each adding its rows to the table."""

from primcache.ops import registration as registration  # any operator may be traced at any time
