"""Signatures, problems, plans, their cache and the settings. Nothing here imports torch."""
