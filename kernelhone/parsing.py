"""Held around `ast.parse`, which can fail on Python 3.11 when threads overlap (CPython's gh-106905)."""

import threading

PARSING = threading.Lock()
