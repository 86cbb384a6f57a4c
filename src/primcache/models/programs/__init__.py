"""Writing programs for a graph's nodes, and running them."""
