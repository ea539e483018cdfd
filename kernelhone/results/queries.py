"""Reads runs, attempts and exchanges back as records."""

import platform
import time
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Connection, RowMapping, select

from kernelhone.records.exchange import Usage
from kernelhone.records.run import Attempt, Exchange, Run, Status
from kernelhone.results import schema
from kernelhone.results.schema import attempts, exchanges, system_prompts

Record = TypeVar("Record", bound=msgspec.Struct)

_SILENCE = 1800  # seconds after which a run on another host is taken for dead


def runs(connection: Connection, *, limit: int | None = None, **equal: object) -> list[Run]:
    """The runs whose columns have these values, newest first."""
    table = schema.runs
    query = (
        select(table, attempts.c.author, attempts.c.evaluation)
        .outerjoin(attempts, attempts.c.id == table.c.best_id)
        .where(*(table.c[name] == value for name, value in equal.items()))
        .order_by(table.c.id.desc())
        .limit(limit)
    )
    return [_run(row) for row in connection.execute(query).mappings()]


def run_of(connection: Connection, number: int) -> Run | None:
    """The run with this id, or the one that holds the attempt with this id."""
    owner = connection.scalar(select(attempts.c.run_id).where(attempts.c.id == number))
    return next(iter(runs(connection, id=owner or number)), None)


def attempts_of(connection: Connection, run: int) -> list[Attempt]:
    query = select(attempts).where(attempts.c.run_id == run).order_by(attempts.c.id)
    return [_record(Attempt, row) for row in connection.execute(query).mappings()]


def exchanges_of(connection: Connection, run: int) -> list[Exchange]:
    query = select(exchanges, system_prompts.c.text).join(system_prompts).where(exchanges.c.run_id == run)
    return [
        _record(
            Exchange,
            row,
            usage=_record(Usage, row),
            prompt={"role": row["role"], "system": row["text"], "user": row["prompt"]},
        )
        for row in connection.execute(query.order_by(exchanges.c.id)).mappings()
    ]


def _record(kind: type[Record], row: RowMapping, **more: Any) -> Record:
    return msgspec.convert({name: row[name] for name in kind.__struct_fields__ if name in row} | more, kind)


def _run(row: RowMapping) -> Run:
    best = row["best_id"] and {
        "attempt": row["best_id"],
        "author": row["author"],
        "evaluation": row["evaluation"],
    }
    killed = row["status"] == Status.RUNNING and not _alive(row["host"], row["pid"], row["updated"])
    status = Status.KILLED if killed else row["status"]
    return _record(Run, row, usage=_record(Usage, row), best=best, status=status)


def _alive(host: str, pid: int, updated: float) -> bool:
    import psutil

    if host != platform.node():
        return time.time() - updated < _SILENCE
    try:
        process = psutil.Process(pid)
        # One that began after the run's last write has only inherited the number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < updated + 2
    except psutil.Error:
        return False
