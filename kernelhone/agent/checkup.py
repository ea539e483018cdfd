"""Tries each thing that a run needs, and says how to mend what fails."""

import os
import shutil
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

from kernelhone.agent import builtin
from kernelhone.agent.identity import local_gpus
from kernelhone.agent.settings import Settings
from kernelhone.errors import KernelhoneError
from kernelhone.harness import Bench, Harness
from kernelhone.harness.kernels import build_cache
from kernelhone.records.evaluation import SANITIZED, Evaluation, Verdict
from kernelhone.records.task import Language, Machine
from kernelhone.results.database import Database

_REINSTALL = (
    "Reinstall kernelhone in a new virtual environment: python3 -m venv .venv && .venv/bin/pip install ."
)
_KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


class State(StrEnum):
    OK = "ok"
    LIMITED = "limited"  # kernelhone works, with less
    FAILED = "failed"


class Finding(Struct, frozen=True):
    check: str
    state: State
    detail: str
    remedy: str | None = None


def checkup(settings: Settings) -> Iterator[Finding]:
    with Harness(settings.harness) as harness:
        try:
            with harness.open("softmax", {"rows": 256}) as bench:
                yield from _harness(bench)
        except KernelhoneError as error:
            yield Finding("harness", State.FAILED, str(error), _REINSTALL)
    yield _toolkit()
    yield _database(Path(settings.db).expanduser())
    if keys := [name for name in _KEYS if os.environ.get(name)]:
        yield Finding("models", State.OK, f"{' and '.join(keys)} set, and not tried")
    else:
        remedy = f"For a hosted model, set {' or '.join(_KEYS)} and pass --model."
        yield Finding("models", State.LIMITED, "no key is set; the built-in coder needs none", remedy)


def _harness(bench: Bench) -> Iterator[Finding]:
    machine = bench.machine
    yield Finding(
        "versions", State.OK, ", ".join(f"{name} {each}" for name, each in machine.versions.items())
    )
    yield _gpu(machine)
    in_force = ", ".join(machine.confinement) or "none"
    yield Finding("confinement", State.FAILED if bench.unconfined else State.OK, in_force, bench.unconfined)
    graph = bench.graph()
    for language in Language:
        source = builtin.write(graph, bench.info, language)
        evaluation = bench.evaluate(source)
        yield _kernel(language, evaluation)
    if machine.has_gpu and evaluation.correct:
        confirmed = bench.confirm(source, evaluation)
        if SANITIZED in confirmed.notes:
            yield Finding("sanitizer", State.OK, "compute-sanitizer checked a kernel")
        else:
            detail = " ".join(confirmed.notes) or confirmed.reason
            yield Finding(
                "sanitizer", State.LIMITED, detail, "Put the CUDA toolkit's compute-sanitizer on PATH."
            )
        profile = bench.profile(source, evaluation)
        yield Finding(
            "profiler", State.LIMITED if profile.remedy else State.OK, profile.source, profile.remedy
        )


def _gpu(machine: Machine) -> Finding:
    if machine.has_gpu:
        return Finding("gpu", State.OK, machine.device)
    detail = f"none: kernels are compiled for the {machine.target.name} and checked on the CPU"
    if local_gpus():
        remedy = (
            "The driver lists a GPU that PyTorch cannot use. Check CUDA_VISIBLE_DEVICES, that PyTorch is a "
            "CUDA build, and that the driver is version 580 or later, which CUDA 13 needs. "
            "For an older driver, docs/install.md says how to use CUDA 12."
        )
        return Finding("gpu", State.FAILED, detail, remedy)
    return Finding(
        "gpu", State.LIMITED, detail, "Measured speedups need an NVIDIA GPU. In Docker, pass --gpus all."
    )


def _kernel(language: Language, evaluation: Evaluation) -> Finding:
    if evaluation.correct:
        place = "the CPU" if evaluation.device == "cpu" else evaluation.device
        return Finding(
            language, State.OK, f"a softmax compiled for the {evaluation.target} and ran right on {place}"
        )
    lacks_compiler = evaluation.verdict is Verdict.UNCHECKED and not shutil.which("g++")
    remedy = "Install a C++ compiler, such as with `apt install g++`." if lacks_compiler else _REINSTALL
    return Finding(language, State.FAILED, f"{evaluation.verdict}: {evaluation.reason}", remedy)


def _toolkit() -> Finding:
    if home := build_cache.toolkit():
        return Finding("load_inline", State.OK, f"nvcc is in {home}")
    remedy = "Only candidates that call load_inline need it. For those, install the CUDA toolkit and ninja."
    return Finding("load_inline", State.LIMITED, "no nvcc", remedy)


def _database(path: Path) -> Finding:
    """A database that does not exist yet is tried in a folder beside it, and not made."""
    try:
        if path.exists():
            with Database(path, create=True):
                return Finding("database", State.OK, f"{path} is writable")
        with TemporaryDirectory(dir=path.parent) as folder, Database(Path(folder, path.name), create=True):
            return Finding("database", State.OK, f"{path} can be made")
    except (KernelhoneError, OSError) as error:
        return Finding("database", State.FAILED, str(error), "Pass --db with a path that you can write.")
