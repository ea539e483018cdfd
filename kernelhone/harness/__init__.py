"""Task and candidate in, evaluation out. Importing this imports no torch."""

from kernelhone.harness.client import Bench, Harness
from kernelhone.harness.requests import Options

__all__ = ["Bench", "Harness", "Options"]
