"""The harness as the main process sees it."""

import os
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Self

from kernelhone.errors import SetupError, TaskError, UsageError
from kernelhone.harness import gpus, requests
from kernelhone.harness.processes.channel import Channel, Closed
from kernelhone.harness.processes.spawn import Child, Spawn, Template, ending
from kernelhone.harness.requests import Opened, Options, Problem
from kernelhone.records.evaluation import Evaluation, Tuned
from kernelhone.records.graph import Graph
from kernelhone.records.profile import Profile
from kernelhone.tasks.files import find_task

_MOST_AT_ONCE = 8


class Bench:
    """One task with its referee. Every method may be called from any thread."""

    def __init__(self, referee: Child, request: requests.Open) -> None:
        self._referee, self._options = referee, request.options
        self._sending = threading.Lock()
        self.capacity = min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)
        self._slots = threading.Semaphore(self.capacity)
        with self._connected():
            referee.channel.send(request)
            opened: Opened = _answer(referee.channel, Opened)
        self.info, self.machine, self.unconfined = opened.info, opened.machine, opened.unconfined

    def require_confinement(self) -> None:
        if self.unconfined and not self._options.unconfined:
            raise SetupError(self.unconfined)

    def require_usable(self) -> None:
        if self.info.unusable:
            raise TaskError(f"No verdict on {self.info.name} would mean anything: {self.info.unusable}.")

    def graph(self) -> Graph:
        graph: Graph = self._ask(requests.Trace(), Graph)
        return graph

    def evaluate(self, source: str) -> Evaluation:
        """Compile, check and, on a GPU, time a candidate. It raises only for our faults and the task's."""
        evaluation: Evaluation = self._ask(requests.Evaluate(source), Evaluation)
        return evaluation

    def confirm(self, source: str, evaluation: Evaluation) -> Evaluation:
        """On a GPU, put a correct candidate through the sanitizer and measure it in a fresh worker."""
        if evaluation.correct and self.machine.has_gpu:
            evaluation = self._ask(requests.Confirm(source, evaluation), Evaluation)
        return evaluation

    def profile(self, source: str, evaluation: Evaluation) -> Profile:
        profile: Profile = self._ask(requests.Inspect(source, evaluation), Profile)
        return profile

    def tune(self, source: str) -> Tuned | None:
        """None with no GPU, no `TUNE` table or no gain."""
        return self._ask(requests.Tune(source), Tuned | None) if self.machine.has_gpu else None

    def _ask(self, request: requests.Request, kind: Any) -> Any:
        """Each request has a channel of its own, so that they can overlap."""
        with self._slots, self._connected():
            near, far = socket.socketpair()
            with closing(Channel(near)) as channel:
                with far, self._sending:
                    self._referee.channel.send_descriptor(far.fileno())
                channel.send(request)
                return _answer(channel, kind)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except Closed as error:
            with self._sending:
                status = self._referee.wait(2)
            raise SetupError(
                f"The process that runs the task's reference {ending(status)}. "
                "If it ran out of memory, lower the task's sizes with --set."
            ) from error


class Harness:
    """Starts warming up at once, so make it before any slow import."""

    def __init__(self, options: Options = Options()) -> None:  # noqa: B008
        if options.gpu:
            gpus.named(options.gpu)
        if not options.timeout > 0:
            raise UsageError("--timeout must be more than 0 seconds.")
        self.options = options
        self._template = Template()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._template.close()

    @contextmanager
    def open(
        self, task: str, sizes: Mapping[str, int] = {}, vary: Mapping[str, list[int]] = {}
    ) -> Iterator[Bench]:
        """Load, resize and audit a task, which is a path or a built-in name."""
        request = requests.Open(
            str(find_task(task)), dict(sizes), dict(vary), self.options, _environment(), str(Path.cwd())
        )
        with closing(self._template.spawn(Spawn("referee"))) as referee:
            yield Bench(referee, request)


def _environment() -> dict[str, str]:
    return {name: os.fsencode(value).decode(errors="replace") for name, value in os.environ.items()}


def _answer(channel: Channel, kind: Any) -> Any:
    if problem := channel.receive(Problem | None):
        raise (TaskError if problem.of_task else SetupError)(problem.message)
    return channel.receive(kind)
