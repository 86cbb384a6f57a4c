"""The way from torch's tensors to the core and back: autograd, tracing and fallbacks."""

import importlib

import torch

try:
    importlib.import_module("primcache.pytorch.compat")
except (AttributeError, ImportError) as error:
    raise ImportError(
        f"primcache expected torch 2.13 or 2.14, got {torch.__version__}, which lacks something "
        f"that it needs ({error}). Run `pip install 'torch>=2.13,<2.15'`, or upgrade primcache."
    ) from error
