"""The search for a kernel."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

from kernelhone.agent.events import Emit, Working
from kernelhone.agent.settings import Settings
from kernelhone.records.run import Run
from kernelhone.tasks.files import find_task

if TYPE_CHECKING:
    from kernelhone.agent.workshop import Workshop


def optimize(
    task: str, settings: Settings, emit: Emit = lambda event: None, workshop: "Workshop | None" = None
) -> list[Run]:
    """Search for a kernel for `task`, and return a run for each sample.

    Jobs in several threads can share a `workshop`, and with it one harness, database and pair of models.
    """
    from kernelhone.agent.workshop import open_workshop, read_start

    find_task(task)
    start = read_start(settings)
    with nullcontext(workshop) if workshop else open_workshop(settings) as shop:
        from kernelhone.agent.job import Job

        emit(Working("loading and auditing the task"))
        with shop.harness.open(task, settings.sizes, settings.vary) as bench:
            return Job(settings, start, shop, bench, emit).play()
