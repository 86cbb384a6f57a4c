"""Rewrites of the graph that Dynamo hands to the backend. None of them adds a guard on a size."""
