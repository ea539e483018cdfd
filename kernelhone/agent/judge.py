"""The judge's side of an exchange: the prompt to send, and the advice in the reply."""

import json
import re

from kernelhone.agent import replies
from kernelhone.prompts import Prompts
from kernelhone.prompts.filters import line
from kernelhone.records.exchange import Advice, Assignment, Ending, PastAttempt, Prompt, Reply, Role

_SHORTEST, _LONGEST = 16, 1200
# Fields are read one by one, which survives prose around the object, stray commas and a missing end.
_FIELD = re.compile(
    r'"(finding|remedy)"\s*:\s*"((?:\\.|[^"]|"(?!\s*+,?\s*+(?:"\w+"\s*:|}|\Z)))*+)', re.DOTALL
)
_DONE = re.compile(r'"done"\s*:\s*true')
_KERNEL = re.compile(r"```[^`]*\bclass ModelNew\b[^`]*(?:```)?")  # of no use once it is on one line


def prompt(prompts: Prompts, assignment: Assignment, attempt: PastAttempt) -> Prompt:
    """Asks for one defect of a failed attempt, or one bottleneck of a correct one, from its `digest`."""
    template = "bottleneck" if attempt.evaluation.correct else "defect"
    return prompts.render(Role.JUDGE, template, assignment, [attempt])


def extract(reply: Reply) -> Advice | None:
    """None if the reply holds nothing of use; the coder then goes on without advice."""
    text = replies.answer(reply.text)
    if fields := {name: line(_unescaped(value), _LONGEST) for name, value in _FIELD.findall(text)}:
        advice = Advice(fields.get("finding", ""), fields.get("remedy", ""), bool(_DONE.search(text)))
        return advice if any(fields.values()) else None
    # Advice in other words than those asked for is still advice.
    prose = line(_KERNEL.sub("", text), _LONGEST)
    return Advice("", prose) if reply.ending is Ending.COMPLETE and len(prose) >= _SHORTEST else None


def _unescaped(value: str) -> str:
    try:
        return json.loads(f'"{value}"', strict=False).encode(errors="replace").decode()
    except json.JSONDecodeError:
        return value
