"""Compiles and launches the kernels of a candidate inside a worker, and reports each launch."""
