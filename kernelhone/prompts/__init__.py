"""Every word that a model is sent: Jinja templates, and example kernels."""

from kernelhone.prompts.library import Prompts

__all__ = ["Prompts"]
