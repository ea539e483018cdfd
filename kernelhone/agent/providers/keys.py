"""Keys and addresses come from the environment. Keys are taken out of all that a provider sends back."""

import os
from contextlib import suppress
from urllib.parse import urlsplit

from kernelhone.errors import SetupError

_SECRET_NAMES = ("KEY", "TOKEN", "SECRET", "PASSWORD")
# Shorter values are placeholders such as "none" or "x", which honest code contains too.
_SHORTEST_SECRET = 8


def read_key(variable: str) -> str | None:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise SetupError(f"{variable} holds characters that no API key has. Set it again.")
    return key or None


def check_url(variable: str) -> None:
    if (url := os.environ.get(variable)) is None:
        return
    with suppress(ValueError):
        parts = urlsplit(url)
        if url.isprintable() and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    raise SetupError(f"{variable} is not an http:// or https:// address. Correct it, or unset it.")


def missing_key(variable: str) -> SetupError:
    return SetupError(f"{variable} is not set. Export your API key in it, or use --model builtin.")


def redact(text: str) -> str:
    secrets = [value.strip() for name, value in os.environ.items() if name.endswith(_SECRET_NAMES)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return text
