"""`kernelhone eval`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict
from rich.text import Text

from kernelhone.agent.settings import Settings
from kernelhone.cli.flags import takes_harness_settings
from kernelhone.cli.options import JsonOption, TaskArgument
from kernelhone.cli.output import err, json_line, out
from kernelhone.cli.render import render_evaluation
from kernelhone.tasks.files import read_source

if TYPE_CHECKING:
    from kernelhone.harness import Bench


@takes_harness_settings
def evaluate(
    task: TaskArgument,
    candidates: Annotated[
        list[str], typer.Argument(metavar="CANDIDATE...", help="Files that define ModelNew.")
    ],
    settings: Settings,
    as_json: JsonOption = False,
) -> None:
    """Compile and check your own kernels against a task, and time them on a GPU."""
    from kernelhone.harness.verdicts import verdicts

    sources = [read_source(Path(candidate)) for candidate in candidates]
    all_correct = True
    with opened(task, settings) as bench:
        evaluations = verdicts(bench, sources)
        for candidate in candidates:
            with err.status(Text(f"checking {candidate}")):
                evaluation = next(evaluations)
            all_correct &= evaluation.correct
            if as_json:
                json_line({"candidate": candidate} | asdict(evaluation))
            else:
                out.print(render_evaluation(evaluation, candidate))
    raise typer.Exit(0 if all_correct else 1)


@contextmanager
def opened(task: str, settings: Settings) -> Iterator["Bench"]:
    from kernelhone.harness import Harness

    with Harness(settings.harness) as harness, ExitStack() as stack:
        with err.status("loading and auditing the task"):
            bench = stack.enter_context(harness.open(task, settings.sizes, settings.vary))
        yield bench
