"""Opens the database, brings its schema up to date, and hands out transactions."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from kernelhone.errors import SetupError
from kernelhone.results.schema import VERSION

_APPLICATION_ID = int.from_bytes(b"khon")
_PATIENCE = 60  # seconds to wait for another writer


class NoDatabase(SetupError):
    """A command that only reads found nothing to read."""

    exit_status = 2


class Database:
    """Safe to share between threads, and to open from several processes at once."""

    def __init__(self, path: str | Path, *, create: bool = False, read_only: bool = False) -> None:
        self.path = Path(path).expanduser().absolute()
        self._uri = f"{self.path.as_uri()}?mode={'ro' if read_only else 'rwc' if create else 'rw'}"
        self._engine = create_engine("sqlite://", creator=self._connect, poolclass=QueuePool, max_overflow=-1)
        try:
            self._prepare(create, read_only)
        except BaseException:
            self._engine.dispose()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        """A writer takes the lock first: SQLite does not wait for one that a reader asks for later."""
        with self._connection() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    @contextmanager
    def _connection(self) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except DBAPIError as error:
            raise SetupError(
                f"Cannot use the database {self.path}: {error.orig}. "
                "Check that its folder exists and is writable, or choose another file with --db."
            ) from error

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._uri, uri=True, timeout=_PATIENCE, isolation_level=None, check_same_thread=False
        )
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL")
        return connection

    def _prepare(self, create: bool, read_only: bool) -> None:
        if self.path.exists() and not self.path.is_file():
            raise SetupError(
                f"Cannot use the database {self.path}: it is no ordinary file. Name one with --db."
            )
        version = None
        if create or self.path.exists():
            with self.transaction() as connection:
                version = self._version(connection)
        if version is None and not create:
            raise NoDatabase(f"There are no results in {self.path}. Name another database with --db.")
        if version != VERSION and read_only:
            raise SetupError(f"{self.path} is from an older kernelhone. `kernelhone runs` will upgrade it.")
        if version != VERSION:
            self._migrate()
        elif create:
            with self.transaction(write=True) as connection:  # fails now if it ever will
                connection.exec_driver_sql("DELETE FROM tasks WHERE 0")

    def _version(self, connection: Connection) -> str | None:
        """None for an empty database. One that is not ours to change is refused."""
        sql = connection.exec_driver_sql
        owner = sql("PRAGMA application_id").scalar()
        if not owner and not sql("SELECT count(*) FROM sqlite_master").scalar():
            return None
        if owner != _APPLICATION_ID:
            raise SetupError(f"{self.path} is another program's database. Choose another file with --db.")
        version = str(sql("SELECT version_num FROM alembic_version").scalar())
        if not version.isdecimal() or int(version) > int(VERSION):
            raise SetupError(
                f"{self.path} was written by a newer kernelhone. Upgrade, or choose another file with --db."
            )
        return version

    def _migrate(self) -> None:
        from kernelhone.results.migrations import upgrade

        self._use_write_ahead_log()
        with self.transaction(write=True) as connection:
            self._version(connection)  # again, under the lock
            connection.exec_driver_sql(f"PRAGMA application_id = {_APPLICATION_ID}")
            upgrade(connection)

    def _use_write_ahead_log(self) -> None:
        """When two processes switch at once, SQLite fails one of them without waiting."""
        deadline = time.monotonic() + _PATIENCE
        with self._connection() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
                    return
                except DBAPIError as error:
                    busy = getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
                    if not busy or time.monotonic() > deadline:
                        raise
                    time.sleep(0.02)
