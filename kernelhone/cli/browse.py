"""`kernelhone runs` and `kernelhone show`. Neither creates a database."""

import sys
from typing import Annotated

from typer import Argument, Option

from kernelhone.agent.settings import load
from kernelhone.cli.options import DbOption, JsonOption
from kernelhone.cli.output import err, json_line, out
from kernelhone.errors import UsageError

_SCREENFUL = 20
_LARGEST_ID = 2**63 - 1


def runs(
    task: Annotated[str | None, Option("--task", metavar="NAME", help="Only the runs of this task.")] = None,
    limit: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=10**9,
            help="How many to list.",
            show_default=f"{_SCREENFUL}; all with --json",
        ),
    ] = None,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs, newest first."""
    from kernelhone.cli import describe, views
    from kernelhone.results import queries
    from kernelhone.results.database import Database, NoDatabase

    path, limit = load(db=db).db, limit or (None if as_json else _SCREENFUL)
    try:
        with Database(path) as database, database.transaction() as connection:
            found = queries.runs(connection, limit=limit, **({"task": task} if task else {}))
    except NoDatabase:
        found = []
    if not found:
        hint = describe.command("optimize", task or "softmax", db=path)
        err.print(f"No runs{f' of {task}' if task else ''} in {path}. Start one with: {hint}", soft_wrap=True)
    elif as_json:
        for run in found:
            json_line(describe.run_json(run))
    else:
        out.print(views.runs_table(found))
        more = "; --limit lists more" if len(found) == limit else ""
        err.print(
            f"\nOpen one with {describe.command('show', 'RUN', db=path)}{more}.", style="dim", soft_wrap=True
        )


def show(
    number: Annotated[
        int | None,
        Argument(
            metavar="ID", min=1, max=_LARGEST_ID, help="A run or an attempt.", show_default="the latest run"
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Print every prompt and reply in full.")] = False,
    source: Annotated[bool, Option("--source", help="Print only the kernel; of a run, its best.")] = False,
    db: DbOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run as its tree of attempts, or an attempt with its code, verdict, prompts and replies."""
    from kernelhone.cli import describe, views
    from kernelhone.results import queries
    from kernelhone.results.database import Database

    path = load(db=db).db
    with Database(path) as database, database.transaction() as connection:
        run = (
            queries.run_of(connection, number)
            if number
            else next(iter(queries.runs(connection, limit=1)), None)
        )
        if run is None:
            missing = f"no run or attempt {number}" if number else "no runs"
            raise UsageError(f"{path} has {missing}. List the runs with: {describe.command('runs', db=path)}")
        attempts = {each.id: each for each in queries.attempts_of(connection, run.id)}
        exchanges = queries.exchanges_of(connection, run.id)
    attempt = attempts.get(number or 0)
    if source:
        attempt = attempt or (attempts[run.best.attempt] if run.best else None)
        if attempt is None or not attempt.source:
            raise UsageError(f"{number or run.id} has no kernel to print. Name an attempt that has one.")
    if as_json and attempt:
        json_line(describe.attempt_json(attempt, exchanges))
    elif as_json:
        history = [describe.attempt_json(each, exchanges) for each in attempts.values()]
        failed = [each for each in exchanges if each.attempt_id is None]
        more = {"settings": run.settings, "machine": run.machine, "history": history, "failed_calls": failed}
        json_line(describe.run_json(run) | more)
    elif source and attempt and not out.is_terminal:
        sys.stdout.buffer.write(attempt.source.encode())
    elif source and attempt:
        out.print(attempt.source, soft_wrap=True)
    elif attempt:
        out.print(views.attempt_view(run, attempt, exchanges, full))
    else:
        out.print(views.run_view(run, list(attempts.values()), exchanges, full))
        err.print(
            f"\nOpen an attempt with {describe.command('show', 'ID', db=path)}.", style="dim", soft_wrap=True
        )
