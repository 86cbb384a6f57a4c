"""Rewrites of a whole graph, none of which adds a guard on a size, and the ledger of them."""
