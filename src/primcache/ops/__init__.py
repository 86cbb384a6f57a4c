"""The operators: one file a family, each adding its rows to the table."""

# torch comes first, so that the extension binds to the OpenMP library that torch has loaded.
import torch as torch

from primcache.ops import registration as registration  # any operator may be traced at any time
