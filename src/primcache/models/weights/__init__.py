"""Packing a model's weights, and watching them for writes."""
