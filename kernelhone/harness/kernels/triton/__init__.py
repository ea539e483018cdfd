"""Triton launches: compiled for the target, validated, reported, and run on the GPU or emulated."""

from kernelhone.harness.kernels.triton.builds import preload
from kernelhone.harness.kernels.triton.launches import watch

__all__ = ["preload", "watch"]
