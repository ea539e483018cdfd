"""The coder's side of an exchange: the prompt to send, and the candidate in the reply."""

from collections.abc import Sequence

from msgspec import Struct

from kernelhone.prompts import Prompts
from kernelhone.records.exchange import Assignment, PastAttempt, Prompt, Reply, Template


class NoCandidate(Struct, frozen=True):
    reason: str  # for the user, and for `feedback` in the next prompt


def prompt(
    prompts: Prompts,
    assignment: Assignment,
    template: Template,
    parents: Sequence[PastAttempt] = (),
    *,
    idea: int = 0,
    feedback: str = "",
) -> Prompt:
    """Prompts that differ only in `idea` (0, 1, 2...) steer towards different kernels."""
    raise NotImplementedError


def extract(reply: Reply) -> str | NoCandidate:
    raise NotImplementedError
