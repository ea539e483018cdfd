"""The judge's side of an exchange: the prompt to send, and the advice in the reply."""

from kernelhone.prompts import Prompts
from kernelhone.records.exchange import Advice, Assignment, PastAttempt, Prompt, Reply


def prompt(prompts: Prompts, assignment: Assignment, attempt: PastAttempt) -> Prompt:
    """Asks for one defect of a failed attempt, or one bottleneck of a correct one, from its `digest`."""
    raise NotImplementedError


def extract(reply: Reply) -> Advice | None:
    """None if the reply holds nothing of use; the coder then goes on without advice."""
    raise NotImplementedError
