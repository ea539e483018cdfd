"""The same pages as one file."""

from collections.abc import Sequence
from pathlib import Path

from kernelhone.results.database import Database


def write(database: Database, path: Path, ids: Sequence[int]) -> None:
    raise NotImplementedError
