"""Judges any candidate for a model against eager and a float64 run."""
