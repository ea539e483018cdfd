"""Reads the files that a user names, and refuses any that could keep it waiting or fill the memory."""

import stat
from pathlib import Path

from kernelhone.errors import UsageError

MAX_BYTES = 1 << 20


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(
                f"Cannot read {path}: it is a folder, a pipe or a device. Name an ordinary file."
            )
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    return content


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    """UTF-8, with no byte-order mark and no CRLF left in it."""
    try:
        return read_bytes(path, limit).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
