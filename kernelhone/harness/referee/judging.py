"""The steps of an evaluation, in order."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from kernelhone.harness import sanitizer
from kernelhone.harness.devices import Cpu, Device
from kernelhone.harness.messages import Refusal
from kernelhone.harness.referee import loose, tools
from kernelhone.harness.referee.baselines import Baselines
from kernelhone.harness.referee.checks import Checks
from kernelhone.harness.referee.entrant import Entrant
from kernelhone.harness.referee.findings import Findings
from kernelhone.harness.referee.measure import measure
from kernelhone.harness.referee.rehearsal import rehearse
from kernelhone.harness.referee.remote import Worker
from kernelhone.harness.referee.setting import Setting
from kernelhone.harness.referee.work import require_dependence
from kernelhone.records.evaluation import SANITIZED, Evaluation, Verdict
from kernelhone.tasks.tolerance import Allowance


class Judging:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.timed = setting.device.kind == "cuda"
        self.relative: Mapping[str, Allowance] = {}  # for timed calls that are too large for float64

    @cached_property
    def baselines(self) -> Baselines:
        return Baselines(self.setting)

    def evaluate(self, source: str) -> Evaluation:
        findings = Findings(self.setting, self.setting.seed())
        with self.setting.scratch(source) as scratch:
            try:
                self._rehearse(source, scratch, findings)
                self._examine(source, scratch, findings)
                evaluation = findings.evaluation(Verdict.CORRECT, _summary(findings))
            except Refusal as refusal:
                evaluation = findings.evaluation(refusal.verdict, refusal.reason)
            if self.setting.options.loose:
                evaluation = replace(evaluation, kernelbench=self._loosely(source, scratch, evaluation))
        return evaluation

    def confirm(self, source: str, evaluation: Evaluation) -> Evaluation:
        """Look for memory faults and races, then measure again, since a winner's first time is biased."""
        findings = Findings(
            self.setting,
            self.setting.seed(),
            kernels=evaluation.kernels,
            checked=evaluation.checked,
            declined=evaluation.declined,
            notes=list(evaluation.notes),
        )
        verdict, reason = evaluation.verdict, evaluation.reason
        try:
            with self.setting.scratch(source) as scratch:
                self._rehearse(source, scratch, findings)
                findings.note(self._sanitize(source, scratch, evaluation))
                with self._worker(scratch, findings) as worker:
                    self._measure(worker, source, findings)
        except Refusal as refusal:
            verdict, reason = refusal.verdict, refusal.reason
        confirmed = findings.evaluation(verdict, reason)
        return replace(
            confirmed,
            kernelbench=evaluation.kernelbench,
            seed=evaluation.seed,
            seconds=evaluation.seconds + confirmed.seconds,
        )

    def _rehearse(self, source: str, scratch: Path, findings: Findings) -> None:
        """This compiles, and needs no GPU, so it runs outside the lock."""
        with Worker(self.setting, Device(), scratch) as worker:
            try:
                for sizes in self.setting.varied:
                    watched = rehearse(worker, source, sizes)
                    if sizes == self.setting.declared:
                        findings.rehearsed = watched
            except Refusal as refusal:
                if not self.timed or refusal.verdict in (Verdict.COMPILE_ERROR, Verdict.TIMEOUT):
                    raise  # otherwise the real call, which comes next, has the last word
            finally:
                findings.kernels = worker.kernels or findings.kernels

    def _examine(self, source: str, scratch: Path, findings: Findings) -> None:
        with self._worker(scratch, findings) as worker:
            checks = Checks(worker, source, findings)
            checks.run()
            if self.timed:
                self.relative = checks.relative.get("own", {})
                self._measure(worker, source, findings)
            if not checks.out_of_time:
                with worker.resumed():
                    return require_dependence(worker, source, checks.accepted[0], findings.seed)
        with self._worker(scratch, findings) as worker:
            return require_dependence(worker, source, checks.accepted[0], findings.seed)

    def _loosely(self, source: str, scratch: Path, evaluation: Evaluation) -> bool | None:
        if evaluation.verdict in (Verdict.COMPILE_ERROR, Verdict.TIMEOUT):
            return False
        setting = self.setting
        runnable = [each.sizes for each in evaluation.checked] or setting.plans(setting.device)
        if evaluation.verdict is Verdict.UNCHECKED or not runnable:
            return None
        sizes = setting.declared if self.timed else runnable[0]
        with setting.device.exclusive(), Worker(setting, setting.device, scratch) as worker:
            return loose.passes(worker, source, sizes, evaluation.seed)

    @contextmanager
    def _worker(self, scratch: Path, findings: Findings) -> Iterator[Worker]:
        with self.setting.device.exclusive():
            for sizes in self.setting.varied if self.timed else []:
                self.baselines.solo(sizes)
            with Worker(self.setting, self.setting.device, scratch) as worker:
                try:
                    yield worker
                finally:
                    findings.kernels = findings.kernels or worker.kernels

    def _measure(self, worker: Worker, source: str, findings: Findings) -> None:
        for sizes in self.setting.varied:
            entrant = Entrant(worker, source, sizes, findings.seed + 1000, self.relative)
            findings.measurements.append(measure(entrant, self.baselines, sizes, findings.seed))
        if self.baselines.problem:
            findings.note(self.baselines.problem)

    def _sanitize(self, source: str, scratch: Path, evaluation: Evaluation) -> str:
        """Refuse a candidate with a memory fault or a race, and say what looked for them."""
        sizes = [each.sizes for each in evaluation.checked[:2]]
        run = tools.runner(self.setting, source, scratch, sizes, capture=False)
        try:
            with self.setting.device.exclusive():
                fault = sanitizer.check(run, evaluation.kernels)
        except sanitizer.Unavailable as unavailable:
            return self._sanitize_on_cpu(source, scratch, evaluation.seed, str(unavailable).rstrip("."))
        if fault:
            raise Refusal(Verdict.INCORRECT, fault)
        return SANITIZED

    def _sanitize_on_cpu(self, source: str, scratch: Path, seed: int, missing: str) -> str:
        try:
            with Worker(self.setting, Cpu(), scratch) as worker:
                Checks(worker, source, Findings(self.setting, seed)).run()
        except Refusal as refusal:
            if refusal.verdict is Verdict.INCORRECT:
                raise
            return f"{missing}, and the CPU cannot run this candidate, so only guard bands looked for faults."
        return f"{missing}, so bounds and races were checked on the CPU."


def _summary(findings: Findings) -> str:
    setting = findings.setting
    place = "the CPU" if setting.device.kind == "cpu" else setting.device.name
    shapes = "; ".join(" ".join(map(str, each.shapes[:3])) for each in findings.checked)
    reduced = "" if any(each.sizes == setting.declared for each in findings.checked) else " reduced"
    return f"Passed every check on {place}, at these{reduced} sizes: {shapes}."
