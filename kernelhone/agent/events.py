"""What a job reports as it goes. Events come from several threads."""

from collections.abc import Callable

from msgspec import Struct

from kernelhone.records.run import Attempt, Run


class Began(Struct, frozen=True):
    run: Run
    earlier: list[Attempt]  # those of a resumed run


class Working(Struct, frozen=True):
    """What the calling thread is now waiting for; empty when it is done."""

    doing: str


class Examined(Struct, frozen=True):
    attempt: Attempt
    best: bool


class Advised(Struct, frozen=True):
    attempt: Attempt


class Notice(Struct, frozen=True):
    text: str


class Ended(Struct, frozen=True):
    """Sent however the run ends, before any error is raised."""

    run: Run
    attempts: list[Attempt]


Event = Began | Working | Examined | Advised | Notice | Ended
Emit = Callable[[Event], None]
