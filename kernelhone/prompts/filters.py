"""Jinja filters that keep outside text short, and in its place."""

import re

_LONGEST_LINE = 400
_ERROR = re.compile(r"error|exception|fail", re.IGNORECASE)


def fence(text: str, language: str = "") -> str:
    """A code block that nothing in `text` can close."""
    ticks = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.strip("\n")
    return f"{ticks}{language}\n{body}\n{ticks}"


def line(text: str, limit: int = _LONGEST_LINE) -> str:
    """One line, which can start no heading and open no block."""
    return _shortened(re.sub("`{3,}", "`", " ".join(text.split())), limit)


def clip(text: str, limit: int) -> str:
    """The start and the end of a long text."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit * 3 // 4], text[-(limit // 4) :]
    return f"{head}\n[... {len(text) - len(head) - len(tail)} characters left out ...]\n{tail}"


def gist(text: str, limit: int = 2500) -> str:
    """What matters in a long error: its first and last lines, then the earliest errors with their context."""
    if len(text) <= limit:
        return text
    lines = [_shortened(each, _LONGEST_LINE) for each in dict.fromkeys(text.splitlines())]
    last = len(lines) - 1
    errors = [index + after for index, each in enumerate(lines) if _ERROR.search(each) for after in range(3)]
    kept: set[int] = set()
    for index in dict.fromkeys([0, last, *errors, *range(last, 0, -1)]):
        if index <= last:
            limit -= len(lines[index]) + len("\n[...]\n")
            if limit < 0:
                break
            kept.add(index)
    return "\n".join(
        lines[index] if index == 0 or index - 1 in kept else f"[...]\n{lines[index]}"
        for index in sorted(kept)
    )


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."
