"""Which process a run or batch belongs to, and whether that process still lives."""

import os
import platform
import time
from collections.abc import Mapping
from typing import Any

from kernelhone.records.run import Status

_SILENCE = 1800  # seconds after which a process on another host is taken for dead


def owner() -> dict[str, Any]:
    return {"host": platform.node(), "pid": os.getpid()}


def status_of(row: Mapping[Any, Any]) -> Status:
    killed = row["status"] == Status.RUNNING and not _alive(row["host"], row["pid"], row["updated"])
    return Status.KILLED if killed else Status(row["status"])


def _alive(host: str, pid: int, updated: float) -> bool:
    import psutil

    if host != platform.node():
        return time.time() - updated < _SILENCE
    try:
        process = psutil.Process(pid)
        # One that began after the last write has only inherited the number.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < updated + 2
    except psutil.Error:
        return False
