"""Finds out where a correct candidate's time goes. Only `capture`, which runs in a worker, imports torch."""

from kernelhone.harness.profile.collector import collect

__all__ = ["collect"]
