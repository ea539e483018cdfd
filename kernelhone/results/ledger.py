"""Writes one batch: which tasks it has, and how far each has got."""

import threading
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import Connection

from kernelhone.errors import UsageError
from kernelhone.records.batch import Batch, Entry
from kernelhone.records.run import Status
from kernelhone.results import schema, summary
from kernelhone.results.database import Database
from kernelhone.results.journal import next_id, row_for, update
from kernelhone.results.owners import owner


class Ledger:
    """Safe to share between threads."""

    def __init__(
        self,
        database: Database,
        wanted: Batch,
        entries: list[Entry],
        current: Callable[[Entry], bool] = lambda entry: True,
    ) -> None:
        """Start the batch, or take over the one with its key and keep each entry that is still `current`."""
        self._database, self._lock = database, threading.Lock()
        self._counted = time.monotonic()
        with database.transaction(write=True) as connection:
            self.batch = self._claim(connection, wanted)
            stored = {_place(each): each for each in summary.entries_of(connection, self.batch.id)}
            kept = {place: entry for place, entry in stored.items() if current(entry)}
            self.entries = [kept.get(_place(entry), entry) for entry in entries]
            for gone in {each.id for each in stored.values()} - {each.id for each in self.entries}:
                _drop(connection, gone)
            for position, entry in enumerate(self.entries):
                self._list(connection, entry, position)

    def save(self, entry: Entry) -> None:
        with self._lock, self._database.transaction(write=True) as connection:
            update(connection, schema.entries, asdict(entry))
            update(connection, schema.batches, self._row(self.batch))

    def renew(self, entry: Entry) -> None:
        """Part an entry from its runs, for a task that turns out to have changed."""
        with self._database.transaction(write=True) as connection:
            _release(connection, entry.id)

    def end(self, status: Status, reason: str = "") -> None:
        with self._lock, self._database.transaction(write=True) as connection:
            self.batch.status, self.batch.reason = status, reason
            update(connection, schema.batches, self._row(self.batch))

    def _claim(self, connection: Connection, wanted: Batch) -> Batch:
        for batch in summary.batches(connection, key=wanted.key, limit=1):
            if batch.status is Status.RUNNING:
                raise UsageError(f"Batch {batch.id} is still going in another process. Stop that one first.")
            batch.status, batch.reason, batch.settings = Status.RUNNING, "", wanted.settings
            update(connection, schema.batches, self._row(batch))
            return batch
        wanted.id, wanted.started = next_id(connection), time.time()
        connection.execute(schema.batches.insert(), self._row(wanted))
        return wanted

    def _list(self, connection: Connection, entry: Entry, position: int) -> None:
        if entry.id:
            update(connection, schema.entries, {"id": entry.id, "position": position})
        else:
            row = asdict(entry) | {"id": None, "batch_id": self.batch.id, "position": position}
            entry.id = connection.execute(schema.entries.insert(), row).lastrowid

    def _row(self, batch: Batch) -> dict[str, Any]:
        since, self._counted = self._counted, time.monotonic()
        batch.seconds, batch.updated = batch.seconds + self._counted - since, time.time()
        return row_for(schema.batches, asdict(batch) | owner())


def _place(entry: Entry) -> tuple[object, ...]:
    return entry.path, *sorted(entry.sizes.items())


def _release(connection: Connection, entry: int) -> None:
    """The runs stay in the database, as runs of their own."""
    runs = schema.runs
    connection.execute(runs.update().where(runs.c.entry_id == entry).values(batch_id=None, entry_id=None))


def _drop(connection: Connection, entry: int) -> None:
    _release(connection, entry)
    connection.execute(schema.entries.delete().where(schema.entries.c.id == entry))
