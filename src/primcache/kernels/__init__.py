"""For each kind of problem, the candidates that may solve it, and their steps."""
