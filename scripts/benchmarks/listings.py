"""Times each listing, start-up included, on a generated database while another process writes to it.

python scripts/benchmarks/listings.py /tmp/large.db
"""

import argparse
import multiprocessing
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

from kernelhone.harness.gpus import GPUS
from kernelhone.records.batch import Batch, Entry, State
from kernelhone.records.evaluation import Evaluation, Interval, Measurement, Verdict
from kernelhone.records.run import Attempt, Author, Run, Status
from kernelhone.records.task import Language, Machine, Precision, TaskInfo
from kernelhone.results.database import Database
from kernelhone.results.journal import Journal
from kernelhone.results.ledger import Ledger
from kernelhone.results.summary import batches

TASKS, ATTEMPTS = 250, 10
MACHINE = Machine(device="NVIDIA H100", target=GPUS["H100"], versions={}, confinement=[])
COMMON = {"language": Language.TRITON, "model": "generated"}


def evaluation() -> Evaluation:
    ratio = random.lognormvariate(0, 0.5)
    span = Interval(ratio, ratio * 0.99, ratio * 1.01)
    times = Measurement(
        sizes={}, ms=span, baseline_ms={"eager": span}, speedups={"eager": span}, peak_bytes=0
    )
    where = {"device": MACHINE.device, "target": "H100"}
    return Evaluation(verdict=Verdict.CORRECT, reason="", speedup=ratio, measurements=[times], **where)


def play(database: Database, name: str, pause: float = 0, **links: int) -> None:
    task = TaskInfo(
        **dict.fromkeys(("name", "path", "source", "version"), name),
        **{"imported": {}, "sizes": {}, "varied": [], "inputs": [], "outputs": [], "operations": []},
        precision=Precision.DEFAULT,
        floor_ms=1,
    )
    run = Run(
        **dict.fromkeys(("task", "task_version", "key"), name),
        **{"strategy": "tree", "sample": 0, "seed": 0, "settings": {}, "prompts_hash": None},
        **COMMON | links,
        precision=task.precision,
        machine=MACHINE,
    )
    journal = Journal.start(database, run, task, {})
    for round in range(ATTEMPTS):
        source = "".join(f"x{line} = {random.randrange(2)}  # {'.' * 30}\n" for line in range(100))
        parents = [journal.best.id] if journal.best else []
        attempt = Attempt(
            round=round, slot=0, author=Author.TUNER, source=source, parents=parents, evaluation=evaluation()
        )
        journal.save(attempt, best=attempt.beats(journal.best))
        time.sleep(pause)
    journal.end(Status.FINISHED, "")


def fill(database: Database, attempts: int) -> None:
    for number in range(attempts // (TASKS * ATTEMPTS)):
        entries = [Entry(task=f"task_{n}", path=f"{n}.py", state=State.DONE) for n in range(TASKS)]
        ledger = Ledger(database, Batch(name="generated", key=str(number), **COMMON), entries)
        for entry in ledger.entries:
            play(database, entry.task, batch_id=ledger.batch.id, entry_id=entry.id)
        ledger.end(Status.FINISHED)


def keep_writing(path: Path) -> None:
    with Database(path) as database:
        while True:
            play(database, "task_0", pause=0.05)


def timed(*words: object) -> tuple[float, float]:
    """Seconds of CPU and on the clock."""
    before, began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.monotonic()
    subprocess.run([sys.executable, "-m", "kernelhone", *map(str, words)], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("db", type=Path, help="made if it is missing")
    parser.add_argument("--attempts", type=int, default=100_000)
    arguments = parser.parse_args()
    missing = not arguments.db.exists()
    with Database(arguments.db, create=True) as database:
        fill(database, arguments.attempts * missing)
        with database.transaction() as connection:
            new, old = (batch.id for batch in batches(connection, limit=2))
    multiprocessing.Process(target=keep_writing, args=[arguments.db], daemon=True).start()
    commands = [
        *(
            "runs",
            "runs --task task_7",
            "runs --status failed",
            "runs --batches",
            f"runs --batch {new} --json",
        ),
        *(f"show {new}", f"show {new + 1}", f"show {new + 3}", f"diff {new + 3}"),
        *(
            "report",
            "report --json",
            f"report {new}",
            f"report {old} {new}",
            "runs --json",
            "runs --format csv",
        ),
    ]
    for command in commands:
        cpu, clock = min(timed(*command.split(), "--db", arguments.db) for _ in range(3))
        print(f"{command:<32}{cpu:.2f} s of CPU, {clock:.2f} s on the clock", flush=True)


if __name__ == "__main__":
    main()
