"""Breaks the built-in coder's kernels in one place at a time, and lists the mutants that still pass."""

import argparse
import ast
import random
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kernelhone.agent import builtin
from kernelhone.harness import Harness, Options
from kernelhone.records.task import Language
from kernelhone.tasks.files import built_in

MUTATIONS = {
    "dropped mask": [
        (r", mask=[^,()]+(, other=[^,()]+(\([^()]*\))?)?", ""),
        (r"(?<=\bif )\([^()]* < [^()]*\)", "(true)"),
    ],
    "dropped barrier": [(r"__sync(threads|warp)\(\);", ";")],
    "shifted index": [
        (r"(threadIdx\.x|blockIdx\.x|tl\.program_id\(\d\)|tl\.arange\([^()]*\))", r"(\1 + 1)"),
        (r"(?<=\w)\[(\w*[a-z]\w*)\](?! ?[;,] *(//.*)?$)", r"[\1 + 1]"),
    ],
    "changed constant": [
        (r"(?<![\w.])(\d+\.\d+)", r"1.05 * \1"),
        (r"(?<=[-+*/%<>] )(\d+)(?![\w.])", r"(\1 + 1)"),
    ],
    "changed operator": [
        *(
            (rf" {re.escape(old)} ", f" {new} ")
            for old, new in ("+-", "-+", "*+", "/*", ("<", "<="), ("+=", "="))
        ),
        (r"\b(f|tl\.)max(f|imum|)\(", r"\1min\2("),
    ],
}


def kernel_lines(source: str) -> list[int]:
    """The lines of Triton kernels and of strings that hold CUDA."""
    numbers: list[int] = []
    for node in ast.walk(ast.parse(source)):
        jitted = isinstance(node, ast.FunctionDef) and "jit" in "".join(map(ast.unparse, node.decorator_list))
        if jitted or (isinstance(node, ast.Constant) and re.search("__global__|__device__", str(node.value))):
            numbers += range(node.lineno, node.end_lineno)
    return numbers


def mutants(source: str) -> Iterator[tuple[str, str, str]]:
    """The kind, the change and the mutated source."""
    lines = source.split("\n")
    for number in kernel_lines(source):
        code = re.split(r'# |^\s*//|; +//|"""', lines[number])[0]
        for kind, rules in MUTATIONS.items():
            for pattern, replacement in rules:
                for match in re.finditer(pattern, code):
                    line = (
                        lines[number][: match.start()]
                        + match.expand(replacement)
                        + lines[number][match.end() :]
                    )
                    change = f"line {number + 1}\n    - {lines[number].strip()}\n    + {line.strip()}"
                    yield kind, change, "\n".join([*lines[:number], line, *lines[number + 1 :]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(built_in()))
    parser.add_argument(
        "--each", type=int, default=8, help="mutants of each kind, for each task and language"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    verdicts: Counter[str] = Counter()
    with Harness(Options(timeout=20, seed=args.seed)) as harness:
        for task in args.tasks:
            with harness.open(task) as bench, ThreadPoolExecutor(bench.capacity) as pool:
                for language in Language:
                    source = builtin.write(bench.graph(), bench.info, language)
                    assert bench.evaluate(source).correct, f"{task} in {language} fails unmutated"
                    every = list(mutants(source))
                    random.Random(args.seed).shuffle(every)
                    chosen = [
                        m for kind in MUTATIONS for m in [m for m in every if m[0] == kind][: args.each]
                    ]
                    judged = pool.map(
                        partial(lambda bench, m: bench.confirm(m[2], bench.evaluate(m[2])), bench), chosen
                    )
                    for (kind, change, _), evaluation in zip(chosen, judged, strict=True):
                        verdicts[evaluation.verdict] += 1
                        if evaluation.verdict in ("correct", "unchecked"):
                            print(f"{evaluation.verdict}: {task}, {language}, {kind}, {change}", flush=True)
    print(
        f"{verdicts.total()} mutants:", ", ".join(f"{count} {name}" for name, count in verdicts.most_common())
    )


if __name__ == "__main__":
    main()
