"""The two streams. Text from tasks and models passes through here, and stays text."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

# Control characters but tab and newline, marks that reorder a line, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 200


class Terminal(Console):
    """A console that reads no markup in a string and lets no escape sequence through."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)
        if not self.is_terminal:
            self.width = _PIPE_WIDTH

    def print(self, *objects: Any, **options: Any) -> None:
        """A file or pipe gets no padding at the ends of lines."""
        if self.is_terminal:
            return super().print(*objects, **options)
        with self.capture() as drawn:
            super().print(*objects, **options)
        trimmed = "\n".join(line.rstrip(" ") for line in drawn.get().split("\n"))
        return super().print(Segments([Segment(trimmed)]), crop=False)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for text, style, control in super().render(renderable, options):
            yield Segment(text if control else printable(text), style, control)


out = Terminal()
err = Terminal(stderr=True)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("", text)


def json_line(value: Any) -> None:
    """Print a record, or a dict or list of them, as one line of ASCII JSON."""
    print(json_text(value), flush=True)


def json_text(value: Any) -> str:
    text = msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return (
        text if text.isascii() and "\x7f" not in text else json.dumps(json.loads(text))
    )  # slow, but escapes


def hint(text: str) -> None:
    err.print(f"\n{text}", style="dim", soft_wrap=True)


def error(message: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)


def facts(rows: Iterable[tuple[str, RenderableType]]) -> Table:
    """Labels on the left and their values on the right."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=9)
    table.add_column(overflow="fold")
    for label, value in rows:
        table.add_row(label, value)
    return table
