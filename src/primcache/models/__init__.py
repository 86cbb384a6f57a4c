"""Whole models on primcache: `optimize`, and the ``torch.compile`` backend."""
