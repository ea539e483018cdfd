"""Every word that a model is sent."""

from pathlib import Path


class Prompts:
    hash: str  # of the templates and examples in use

    def __init__(self, overrides: Path | None = None) -> None:
        """Templates in `overrides` replace ours by name. Raises `UsageError` for a bad folder or template."""
