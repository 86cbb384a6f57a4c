"""Bytes to tallies: one pass over each log, keeping nothing for each line."""
