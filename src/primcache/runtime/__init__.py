"""Holds only the module that stored pickles name."""
