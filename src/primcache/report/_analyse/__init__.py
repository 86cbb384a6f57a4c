"""Tallies to figures, a verdict and findings."""
