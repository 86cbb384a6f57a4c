"""Skipping the positions that an attention mask leaves out."""
