"""The coder's side of an exchange: the prompt to send, and the candidate in the reply."""

import ast
import re
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from kernelhone.agent import replies
from kernelhone.prompts import Prompts
from kernelhone.records.exchange import Assignment, Ending, PastAttempt, Prompt, Reply, Role, Template

_MOST_BLOCKS = 200  # a model that sends more is stuck in a loop
_MODEL_NEW = re.compile(r"^(?:class ModelNew\b|ModelNew *=)", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import|from) \w", re.MULTILINE)
_REASONS = {
    Ending.COMPLETE: "The reply had no Python block that defines ModelNew. Send the whole file in one block.",
    Ending.TRUNCATED: "The reply hit the token limit before the file ended. Think less and write less.",
    Ending.REFUSED: "The reply was a refusal. The request is only to speed up numerical code.",
    Ending.EMPTY: "The reply was empty. Send the whole file in one Python block.",
    Ending.OVERFLOW: "The prompt did not fit the model's context.",
}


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
    return prompts.render(Role.CODER, template, assignment, parents, idea, feedback)


def extract(reply: Reply) -> str | NoCandidate:
    """The last whole file in the reply. One with a syntax error counts: the harness will say where it is."""
    text = replies.answer(reply.text)
    whole = reply.ending is Ending.COMPLETE
    codes = [block.code for block in islice(replies.blocks(text), _MOST_BLOCKS) if block.closed or whole]
    if whole and not any(map(_MODEL_NEW.search, codes)):
        codes = [replies.unfenced(text)]
    found = [index for index, code in enumerate(codes) if _MODEL_NEW.search(code)]
    if not found:
        return NoCandidate(_REASONS[reply.ending])
    # A later block with no imports is an excerpt that the model is explaining.
    chosen = max(found, key=lambda index: (bool(_IMPORT.search(codes[index])), index))
    return _completed(codes[chosen], codes[:chosen])


def _completed(code: str, earlier: Sequence[str]) -> str:
    """`code`, after the earlier blocks that define what it lacks: some models send a file in parts."""
    missing = _undefined(code)
    for part in reversed(earlier):
        if missing and missing & _names(part)[0]:
            code = f"{part}\n\n{code}"
            missing = _undefined(code)
    return code


def _undefined(code: str) -> set[str]:
    bound, used = _names(code)
    return used - bound


def _names(code: str) -> tuple[set[str], set[str]]:
    """The names that `code` binds and those that it reads, in any scope."""
    bound: set[str] = set()
    used: set[str] = set()
    for node in ast.walk(replies.parse(code) or ast.Pass()):
        match node:
            case ast.Name(id=name, ctx=ast.Load()):
                used.add(name)
            case ast.Name(id=name) | ast.arg(arg=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                bound.add(name)
            case ast.alias(name=name, asname=alias):
                bound.add(alias or name.partition(".")[0])
    return bound, used
