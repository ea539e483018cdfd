"""Models behind one interface. An SDK is imported only when a spec names it."""

from collections.abc import Mapping
from typing import Any

from kernelhone.agent.providers.model import Abandoned, CallFailed, Exhausted, Model, Outage

__all__ = ["Abandoned", "CallFailed", "Exhausted", "Model", "Outage", "connect"]


def connect(
    spec: str, effort: str | None = None, max_tokens: int | None = None, params: Mapping[str, Any] = {}
) -> Model:
    """`spec` is `openai:ID`, `anthropic:ID`, `chat:ID`, `cmd:COMMAND` or `replay:FILE`.

    `max_tokens` defaults by the prompt's role, and `params` go into each request's body as they are.
    """
    raise NotImplementedError
