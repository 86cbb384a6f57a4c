"""Judges any candidate for a model against eager and a float64 run."""

from primcache.accuracy._check import check
from primcache.accuracy._result import Comparison, LayerCost, Result
from primcache.accuracy._tolerance import Tolerance

__all__ = ["Comparison", "LayerCost", "Result", "Tolerance", "check"]
