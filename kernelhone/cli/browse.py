"""`kernelhone runs` and `kernelhone show`. Neither creates a database."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kernelhone.agent.settings import load
from kernelhone.cli import describe, filters
from kernelhone.cli.formats import Format, FormatOption, chosen, fenced, print_list, write
from kernelhone.cli.options import DbOption, JsonOption
from kernelhone.cli.output import err, hint, json_line, out
from kernelhone.errors import UsageError
from kernelhone.records.run import Attempt, Exchange, Run

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from kernelhone.records.batch import Batch, Summary


def runs(
    batches: Annotated[bool, Option("--batches", help="List the batches instead.")] = False,
    task: filters.TaskFilter = None,
    batch: filters.BatchFilter = None,
    language: filters.LanguageFilter = None,
    model: filters.ModelFilter = None,
    precision: filters.PrecisionFilter = None,
    device: filters.DeviceFilter = None,
    status: filters.StatusFilter = None,
    limit: filters.LimitOption = None,
    db: DbOption = None,
    format: FormatOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the runs, newest first."""
    from kernelhone.cli import listings
    from kernelhone.results import queries
    from kernelhone.results.database import Database, NoDatabase

    path, format = load(db=db).db, chosen(format, as_json)
    limit, noun = filters.most(limit, format, 20), "batches" if batches else "runs"
    only = filters.given(task=task, batch_id=batch, precision=precision, device=device, status=status)
    if batches and only:
        raise UsageError("--batches takes only the filters --language and --model.")
    only |= filters.given(language=language, model=model)
    found: list[Any] = []
    with suppress(NoDatabase), Database(path) as database, database.transaction() as connection:
        found = (_batches if batches else queries.runs)(connection, limit=limit, **only)
    if not found:
        start = describe.command(*(["batch", "builtin"] if batches else ["optimize", "softmax"]), db=path)
        remedy = " match the filters." if only else f". Start one with: {start}"
        err.print(f"No {noun} in {path}{remedy}", soft_wrap=True)
        return
    print_list(found, listings.batches() if batches else listings.runs(), format)
    if format is Format.TABLE:
        more = "; --limit lists more" if len(found) == limit else ""
        hint(f"Open one with {describe.command('show', 'ID', db=path)}{more}.")


def show(
    number: Annotated[
        int | None,
        Argument(
            metavar="ID",
            min=1,
            max=filters.LARGEST_ID,
            help="A batch, a run or an attempt.",
            show_default="the latest run",
        ),
    ] = None,
    full: Annotated[bool, Option("--full", help="Print every prompt and reply in full.")] = False,
    source: Annotated[bool, Option("--source", help="Print only the kernel; of a run, its best.")] = False,
    db: DbOption = None,
    format: FormatOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a batch's summary, a run's tree of attempts, or an attempt with its code, prompts and replies."""
    from kernelhone.results import queries
    from kernelhone.results.database import Database

    path, format = load(db=db).db, chosen(format, as_json)
    with Database(path) as database, database.transaction() as connection:
        run = (
            queries.run_of(connection, number)
            if number
            else next(iter(queries.runs(connection, limit=1)), None)
        )
        if run is None:
            _show_batch(_summary(connection, number, path), source, format, path)
            return
        if source:
            _, attempt = kernel_of(connection, number or run.id)
            number = attempt.id
        attempts = queries.attempts_of(connection, run.id)
        exchanges = queries.exchanges_of(connection, run.id)
    named = next((each for each in attempts if each.id == number), None)
    if source and named and format is not Format.JSON:
        write(named.source)
    elif named:
        _show_attempt(run, named, exchanges, full, format)
    else:
        _show_run(run, attempts, exchanges, full, format, path)


def kernel_of(connection: "Connection", number: int) -> tuple[Run, Attempt]:
    """The attempt with this id, or the best of the run with it."""
    from kernelhone.results import queries

    run = queries.run_of(connection, number)
    if run is None:
        raise UsageError(f"{number} is neither a run nor an attempt. `kernelhone runs` lists the runs.")
    attempt = queries.attempt(connection, run.best.attempt if run.id == number and run.best else number)
    if attempt is None or not attempt.source:
        raise UsageError(f"{number} has no kernel. Name an attempt that has one.")
    return run, attempt


def _batches(connection: "Connection", **arguments: Any) -> list["Batch"]:
    from kernelhone.results.summary import batches

    return batches(connection, **arguments)


def _summary(connection: "Connection", number: int | None, path: str) -> "Summary":
    from kernelhone.results.summary import summary

    if found := number and summary(connection, number):
        return found
    missing = f"no batch, run or attempt {number}" if number else "no runs"
    raise UsageError(f"{path} has {missing}. List the runs with: {describe.command('runs', db=path)}")


def _show_batch(summary: "Summary", source: bool, format: Format, path: str) -> None:
    from kernelhone.cli import listings
    from kernelhone.cli.summary import render_summary, summary_json

    assert summary.batch
    if source:
        raise UsageError(f"{summary.batch.id} is a batch, with many kernels. Name a run or an attempt.")
    if format is Format.JSON:
        json_line(summary_json(summary))
    elif format is Format.TABLE:
        out.print(render_summary(summary))
        hint(f"List each task's best with {describe.command('report', summary.batch.id, db=path)}.")
    else:
        print_list(summary.outcomes, listings.outcomes(), format)


def _show_run(
    run: Run, attempts: list[Attempt], exchanges: list[Exchange], full: bool, format: Format, path: str
) -> None:
    from kernelhone.cli import listings, views

    if format is Format.JSON:
        history = [describe.attempt_json(each, exchanges) for each in attempts]
        failed = [each for each in exchanges if each.attempt_id is None]
        more = {"settings": run.settings, "machine": run.machine, "history": history, "failed_calls": failed}
        json_line(describe.run_json(run) | more)
    elif format is Format.TABLE:
        out.print(views.run_view(run, attempts, exchanges, full))
        hint(f"Open an attempt with {describe.command('show', 'ID', db=path)}.")
    else:
        print_list(attempts, listings.attempts(exchanges), format)


def _show_attempt(run: Run, attempt: Attempt, exchanges: list[Exchange], full: bool, format: Format) -> None:
    from kernelhone.cli import listings, views

    if format is Format.TABLE:
        out.print(views.attempt_view(run, attempt, exchanges, full))
    else:
        print_list([attempt], listings.attempts(exchanges), format)
    if format is Format.MARKDOWN and attempt.source:
        write(f"\n{fenced(attempt.source, 'python')}")
