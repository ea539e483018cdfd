"""Finds out what is in force by confining a child and having it try things."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from kernelhone.harness.confine.worker import confine

LANDLOCK_REMEDY = (
    "A candidate could read and write your files, because Landlock is not available. It needs Linux 5.13 "
    "or later with `landlock` in /sys/kernel/security/lsm (add it to the `lsm=` boot option), and in a "
    "container Docker 23 or later with the runc runtime: gVisor has no Landlock."
)
SECCOMP_REMEDY = (
    "A candidate could reach the network, because no seccomp filter can be loaded. Install libseccomp "
    "(`apt install libseccomp2` or `dnf install libseccomp`), on a kernel built with CONFIG_SECCOMP_FILTER."
)
OR_ELSE = "To run model-written code all the same, on a machine with nothing to lose, pass --unconfined."
BROKEN = 255

Attempts = dict[str, list[Callable[[], object]]]


class Confinement(Struct, frozen=True):
    in_force: list[str]
    problem: str | None = None  # with its remedy, where files or the network cannot be confined


def probe() -> Confinement:
    with TemporaryDirectory(prefix="kernelhone-") as folder:
        scratch, outside = Path(folder, "scratch"), Path(folder, "outside")
        scratch.mkdir()
        outside.touch()
        attempts = _attempts(outside, os.getpid())
        status = _try_in_child(scratch, attempts)
    if status < 0 or status == BROKEN:
        return Confinement([], f"A process that confines itself fails here (status {status}). {OR_ELSE}")
    in_force = [name for bit, name in enumerate(attempts) if status >> bit & 1]
    needed = {"files": LANDLOCK_REMEDY, "network": SECCOMP_REMEDY}
    remedies = [remedy for name, remedy in needed.items() if name not in in_force]
    return Confinement(in_force, " ".join([*remedies, OR_ELSE]) if remedies else None)


def _attempts(outside: Path, parent: int) -> Attempts:
    return {
        "files": [outside.read_bytes, lambda: outside.write_bytes(b"")],
        "file metadata": [lambda: outside.chmod(0o600), lambda: os.truncate(outside, 0)],
        "network": [
            lambda: socket.socket(socket.AF_INET, socket.SOCK_STREAM),
            lambda: socket.socket(socket.AF_INET, socket.SOCK_DGRAM),
            lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM),
        ],
        "signals": [lambda: os.kill(parent, 0)],
        "other processes": [lambda: Path(f"/proc/{parent}/environ").open("rb").close()],
        "process group": [os.setsid],
    }


def _try_in_child(scratch: Path, attempts: Attempts) -> int:
    """The child's exit status, which has a bit set for each kind of attempt that was refused."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = BROKEN
    try:
        confine(scratch, [], [], gpu=False)
        status = sum(all(map(_refused, kind)) << bit for bit, kind in enumerate(attempts.values()))
    finally:
        os._exit(status)


def _refused(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except PermissionError:
        return True
    return False
