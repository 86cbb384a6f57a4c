"""PyTorch CPU tensors through oneDNN."""
