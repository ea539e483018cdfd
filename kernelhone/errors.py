"""Failures that end a command. A failed candidate is never one of these: it is an `Evaluation`."""


class KernelhoneError(Exception):
    """The message names the cause and, where there is one, the remedy."""

    exit_status = 3


class UsageError(KernelhoneError):
    exit_status = 2


class TaskError(UsageError):
    """The task cannot be loaded, run or used."""


class SetupError(KernelhoneError):
    """The machine, the database or a model provider failed."""
