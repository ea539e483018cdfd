"""Sweeps a candidate's `TUNE` table: compile in parallel, race what is left, verify the winner in full."""

import math
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kernelhone.harness import tune_table
from kernelhone.harness.devices import Device
from kernelhone.harness.messages import Refusal
from kernelhone.harness.referee.entrant import Entrant
from kernelhone.harness.referee.judging import Judging
from kernelhone.harness.referee.rehearsal import rehearse
from kernelhone.harness.referee.remote import Worker
from kernelhone.harness.referee.setting import Setting
from kernelhone.harness.timing import Contender, block, race, speedup
from kernelhone.records.evaluation import Tuned
from kernelhone.records.task import Sizes

_FINALISTS = 3
_HEAT_BLOCKS = 2


def tune(judging: Judging, source: str) -> Tuned | None:
    """None unless a configuration beats the candidate as it stands by more than the noise."""
    setting = judging.setting
    table = {
        tune_table.filled(source, constants): constants for constants in tune_table.configurations(source)
    }
    table.pop(source, None)
    if not table:
        return None
    with setting.scratch(source) as scratch:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            own, *others = pool.map(lambda each: _spills(setting, each, scratch), [source, *table])
        allowed = own if own < math.inf else 0
        viable = [each for each, spills in zip(table, others, strict=True) if spills <= allowed]
        with setting.device.exclusive():
            times = dict(_heats(judging, viable, scratch))
            winners = _final(judging, source, sorted(times, key=times.__getitem__)[:_FINALISTS], scratch)
    for winner in winners:
        if (evaluation := judging.evaluate(winner)).correct:
            return Tuned(winner, table[winner], evaluation, tried=len(table), dropped=len(table) - len(times))
    return None


def _spills(setting: Setting, source: str, scratch: Path) -> float:
    """The most bytes that one of its kernels spills, or infinity if it cannot compile or launch."""
    with Worker(setting, Device(), scratch) as worker:
        try:
            for sizes in setting.varied:
                rehearse(worker, source, sizes)
        except Refusal:
            return math.inf
        return max((kernel.spill_bytes for kernel in worker.kernels), default=0)


def _heats(judging: Judging, sources: list[str], scratch: Path) -> Iterator[tuple[str, float]]:
    """A rough time for each source. They share a worker until one of them fails in it."""
    waiting = list(sources)
    while waiting:
        with Worker(judging.setting, judging.setting.device, scratch) as worker, suppress(Refusal):
            while waiting:
                source = waiting.pop(0)
                entrants = (_entrant(judging, worker, source, sizes, 0) for sizes in judging.setting.varied)
                quickest = [min(block(entrant) for _ in range(_HEAT_BLOCKS)) for entrant in entrants]
                yield source, statistics.geometric_mean(quickest)


def _final(judging: Judging, source: str, finalists: list[str], scratch: Path) -> list[str]:
    """Those that are faster than `source` beyond doubt, the fastest first."""
    if not finalists:
        return []
    setting, sources, races = judging.setting, [source, *finalists], []
    try:
        with Worker(setting, setting.device, scratch) as worker:
            for sizes in setting.varied:
                entrants = (_entrant(judging, worker, each, sizes, i) for i, each in enumerate(sources))
                races.append(race(dict(zip(sources, entrants, strict=True))))
    except Refusal:
        return []
    rounds = {each: zip(*(one[each] for one in races), strict=True) for each in sources}
    times = {each: list(map(statistics.geometric_mean, rounds[each])) for each in sources}
    gains = {each: speedup(times[source], times[each]) for each in finalists}
    return sorted((each for each in finalists if gains[each].low > 1), key=lambda each: -gains[each].median)


def _entrant(judging: Judging, worker: Worker, source: str, sizes: Sizes, index: int) -> Contender:
    return Entrant(worker, source, sizes, judging.setting.seed(), judging.relative, index)
