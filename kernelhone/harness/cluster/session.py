"""Joins a Ray cluster that is already running. It never starts one, and tells it nothing of the driver."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch
from urllib.parse import urlsplit

from kernelhone.errors import SetupError, UsageError

_CLIENT_PORT = 10001
_TRIES = 3
_PATIENCE = 10  # seconds to wait for the address to answer
# Ray reads these when it is imported.
_DEFAULTS_OFF = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TQDM_PATCH_PRINT": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a call after the end would start a cluster here
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload the whole working folder
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it would seek our address by way of 8.8.8.8
}


@contextmanager
def joined(address: str) -> Iterator[None]:
    if not (find_spec("ray") and find_spec("grpc")):
        raise SetupError("--ray needs the ray extra. Install it with: pip install 'kernelhone[ray]'")
    address = _reachable(address)
    os.environ.update(_DEFAULTS_OFF)
    import ray

    with (
        # Ray would store our command line, which can hold a key, in the cluster's table of jobs,
        patch("ray._private.utils.get_entrypoint_name", lambda: "kernelhone"),
        # and print each of its retries on stdout, among our JSON.
        patch("ray._private.worker.print_to_stdstream", lambda *_, **__: None),
    ):
        _join(address, _TRIES)
        try:
            yield
        finally:
            ray.shutdown()


def _join(address: str, tries: int) -> None:
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        # The head starts a process for each client, and on a busy machine that now and then dies at once.
        if isinstance(error, ConnectionAbortedError) and tries > 1:
            _join(address, tries - 1)
            return
        raise SetupError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip()}\n"
            "Both sides need the same versions of Python and Ray. From a machine that is not one of the "
            f"nodes, use the head's client port, as in ray://HOST:{_CLIENT_PORT}."
        ) from error


def _reachable(address: str) -> str:
    """Ray itself would keep trying a wrong address for minutes."""
    if address == "auto":
        return address
    client = address.startswith("ray://")
    try:
        parts = urlsplit(address if client else f"//{address}")
        port = parts.port or (_CLIENT_PORT if client else None)
        if not (parts.hostname and port) or parts.path or parts.username:
            raise ValueError
        socket.create_connection((parts.hostname, port), _PATIENCE).close()
    except ValueError:
        raise UsageError(
            f"--ray cannot be {address!r}. Write ray://HOST:{_CLIENT_PORT}, or on a node HOST:6379 or auto."
        ) from None
    except OSError as error:
        raise SetupError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. "
            "Check the address, and start one there with `ray start --head`."
        ) from error
    return address if parts.port else f"{address}:{port}"
