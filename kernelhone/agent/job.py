"""One task's job: sets up each sample's run, plays it, and files its best kernel."""

import secrets
from contextlib import suppress

from msgspec.structs import replace

from kernelhone.agent import builtin
from kernelhone.agent.budget import Budget, OutOfTotal
from kernelhone.agent.dialogue import Dialogue
from kernelhone.agent.events import Began, Emit, Ended, Notice, Working
from kernelhone.agent.examiner import Examiner
from kernelhone.agent.filing import file_kernel
from kernelhone.agent.identity import digest, storable
from kernelhone.agent.loop import search
from kernelhone.agent.providers import Abandoned, Exhausted, Replay
from kernelhone.agent.settings import Recall, Settings
from kernelhone.agent.workshop import Workshop
from kernelhone.errors import KernelhoneError, TaskError, UsageError
from kernelhone.harness import Bench
from kernelhone.parsing import PARSING
from kernelhone.records.exchange import Assignment, Memory, Role
from kernelhone.records.graph import Graph, describe
from kernelhone.records.run import Attempt, Author, Run, Status
from kernelhone.results import queries
from kernelhone.results.journal import Journal
from kernelhone.results.memory import recall

NO_BACKWARD = "The built-in coder writes no backward kernels. Name a model with --model."
# A run is resumed only if its other settings are the same.
_MAY_CHANGE = {
    *("rounds", "samples", "max_cost", "max_time", "max_attempts", "max_tokens", "reply_tokens"),
    *("resume", "judge", "timeout", "unconfined", "db", "out", "ray", "jobs", "max_total_cost"),
}
_IDENTITY = [name for name in Settings.__struct_fields__ if name not in _MAY_CHANGE]


class Job:
    def __init__(
        self,
        settings: Settings,
        start: str | None,
        shop: Workshop,
        bench: Bench,
        emit: Emit,
        place: tuple[int, int] | None = None,
    ) -> None:
        """`place` is the ids of a batch and of the task's entry there. Such a job always resumes."""
        self._place, self._resume = place, settings.resume or place is not None
        self._settings, self._start, self._shop, self._bench, self._emit = settings, start, shop, bench, emit
        bench.require_usable()
        if shop.models:
            bench.require_confinement()
        self._budget = self._new_budget()
        self._graph: Graph | None = None
        self._untraceable = ""
        emit(Working("tracing the task"))
        try:
            self._graph = bench.graph()
        except TaskError as error:
            self._untraceable = str(error)
        emit(Working(""))

    def play(self) -> list[Run]:
        """Samples share the task's budget, but in a benchmark, where each has one of its own."""
        wanted = [self._describe(sample) for sample in range(self._settings.samples)]
        if self._resume and not self._place:
            self._require_resumable(wanted)
        if not self._settings.benchmark:
            self._recall_spending(wanted)
        runs: list[Run] = []
        for run in wanted:
            if self._settings.benchmark:
                self._budget = self._new_budget()
                self._recall_spending([run])
            elif self._budget.refused:
                self._emit(Notice(f"The budget ran out after {len(runs)} of {len(wanted)} samples."))
                break
            journal = Journal.resume(self._shop.database, run) if self._resume else None
            operations = self._graph.operations() if self._graph else {}
            runs.append(
                self._play(journal or Journal.start(self._shop.database, run, self._bench.info, operations))
            )
        return runs

    def _play(self, journal: Journal) -> Run:
        status, reason = Status.FAILED, ""
        try:
            self._emit(Began(journal.run, journal.attempts))
            self._cue_replays(journal)
            if not journal.attempts or journal.attempts[-1].round == 0:
                self._plant(journal)
            examiner = Examiner(self._bench, journal, self._budget, self._emit)
            dialogue = self._shop.models and Dialogue(
                self._shop.models, self._assignment(journal), journal, examiner, self._budget, self._emit
            )
            status, reason = Status.FINISHED, search(self._settings, journal, examiner, dialogue, self._emit)
            self._profile_best(journal, examiner)
        except (KeyboardInterrupt, SystemExit, Abandoned):
            status = Status.INTERRUPTED
            raise
        except Exception as error:
            if isinstance(error, OutOfTotal) or self._shop.stopping.is_set():
                status = Status.INTERRUPTED
            reason = str(error)
            raise
        finally:
            journal.end(status, reason)
            file_kernel(journal, self._settings.out, self._emit)
            self._emit(Ended(journal.run, journal.attempts))
        return journal.run

    def _cue_replays(self, journal: Journal) -> None:
        """Say what a recording is, and wind it past the replies that a resumed run already has."""
        if not (models := self._shop.models):
            return
        if isinstance(models.coder, Replay):
            label, run = models.coder.label, journal.run
            self._emit(Notice(f"No model is asked: the replies are recorded. {label.label}"))
            if (label.task, label.language) != (run.task, run.language):
                self._emit(
                    Notice(f"They were written for {label.task} in {label.language}, and may not fit.")
                )
        with self._shop.database.transaction() as connection:
            stored = queries.exchanges_of(connection, journal.run.id)
        for exchange in stored:
            model = models.coder if exchange.prompt.role is Role.CODER else models.judge
            if isinstance(model, Replay):
                with suppress(Exhausted):
                    model.complete(exchange.prompt)

    def _new_budget(self) -> Budget:
        settings = self._settings
        return Budget(settings.max_cost, settings.max_tokens, settings.max_time, self._shop.total)

    def _profile_best(self, journal: Journal, examiner: Examiner) -> None:
        """The run's result stands whether or not this works."""
        try:
            if journal.best:
                examiner.profile(journal.best)
        except KernelhoneError as error:
            self._emit(Notice(f"The best kernel could not be profiled. {error}"))

    def _plant(self, journal: Journal) -> None:
        """Store the attempts that need no model: the built-in coder's kernel, and the user's."""
        authors = {attempt.author for attempt in journal.attempts}
        if Author.BUILTIN not in authors and not self._settings.benchmark and (source := self._built_in()):
            journal.save(Attempt(round=0, slot=0, author=Author.BUILTIN, source=source))
        if Author.USER not in authors and self._start is not None:
            journal.save(Attempt(round=0, slot=1, author=Author.USER, source=self._start))

    def _built_in(self) -> str | None:
        if self._settings.backward:
            if not self._settings.has_model:
                self._emit(Notice(NO_BACKWARD))
            return None
        if self._graph is None:
            self._emit(Notice(f"The built-in coder cannot read this task. {self._untraceable}"))
            return None
        try:
            with PARSING:
                return builtin.write(self._graph, self._bench.info, self._settings.language)
        except builtin.NothingToFuse as nothing:
            self._emit(Notice(f"The built-in coder found nothing to fuse. {nothing}"))
            return None

    def _assignment(self, journal: Journal) -> Assignment:
        settings, memory = self._settings, Memory()
        if settings.memory is not Recall.OFF and not settings.benchmark:
            with self._shop.database.transaction() as connection:
                memory = recall(connection, journal.run, every_task=settings.memory is Recall.ALL)
        if memory.best and any(each.source == memory.best.source for each in journal.attempts):
            memory = replace(memory, best=None)
        return Assignment(
            task=self._bench.info,
            machine=self._bench.machine,
            language=settings.language,
            graph=describe(self._graph) if self._graph else "",
            hint=settings.hint,
            memory=memory,
        )

    def _describe(self, sample: int) -> Run:
        settings, info, machine = self._settings, self._bench.info, self._bench.machine
        stored = storable(settings)
        identity = [
            info.version,
            machine.device,
            machine.target.name,
            sample,
            self._place,
            [stored[name] for name in _IDENTITY],
        ]
        batch, entry = self._place or (None, None)
        return Run(
            task=info.name,
            task_version=info.version,
            batch_id=batch,
            entry_id=entry,
            key=digest(identity),
            language=settings.language,
            precision=settings.precision,
            model=stored["model"],
            strategy=settings.strategy,
            sample=sample,
            seed=secrets.randbits(31) if settings.seed is None else settings.seed + sample,
            settings=stored,
            machine=machine,
            prompts_hash=self._shop.models.prompts.hash if self._shop.models else None,
        )

    def _recall_spending(self, wanted: list[Run]) -> None:
        """Count what the runs to be resumed have spent."""
        if not self._resume:
            return
        with self._shop.database.transaction() as connection:
            for run in (run for each in wanted for run in queries.runs(connection, key=each.key, limit=1)):
                for exchange in queries.exchanges_of(connection, run.id):
                    self._budget.recall(exchange.usage)

    def _require_resumable(self, wanted: list[Run]) -> None:
        """Refuse to pay anew for an unfinished run that a changed setting hides."""
        with self._shop.database.transaction() as connection:
            found = any(queries.runs(connection, key=each.key, limit=1) for each in wanted)
            latest = queries.runs(connection, task=wanted[0].task, batch_id=None, limit=1)
        if not found and latest and latest[0].status is not Status.FINISHED:
            old, new = latest[0].settings, wanted[0].settings
            changes = [f"{name} was {old.get(name)}" for name in _IDENTITY if old.get(name) != new[name]]
            why = ", ".join(changes) or "the task or the GPU has changed"
            raise UsageError(
                f"Run {latest[0].id} cannot be resumed: {why}. "
                "Repeat its command with --resume, or leave --resume out to start over."
            )
