"""What each PyTorch function means in the intermediate form. Importing a module registers its rules."""

from kernelhone.agent.builtin.rules import losses, norms, pointwise, pooling, reductions, views
from kernelhone.agent.builtin.rules.table import find

__all__ = ["find", "losses", "norms", "pointwise", "pooling", "reductions", "views"]
