"""Final verdicts on candidates that a user hands in, with no search around them."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernelhone.harness.client import Bench
from kernelhone.records.evaluation import Evaluation


def verdicts(bench: Bench, sources: Sequence[str]) -> Iterator[Evaluation]:
    """Evaluate and confirm the sources side by side, and yield the results in order."""
    bench.require_usable()
    bench.require_confinement()
    pool = ThreadPoolExecutor(bench.capacity)
    try:
        yield from pool.map(lambda source: bench.confirm(source, bench.evaluate(source)), sources)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # what is running ends with the referee
