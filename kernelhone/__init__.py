"""Turns a PyTorch module into a faster, checked CUDA or Triton kernel."""
