"""The parts of `explain`, and what the compile backend notes down for it."""
