"""The way from torch's tensors to the core and back: autograd, tracing and fallbacks."""
