"""Finds and reads task and candidate files, without running them."""

import tokenize
from pathlib import Path

from kernelhone.errors import TaskError, UsageError

SUITE = Path(__file__).parent / "suite"
MAX_SOURCE_BYTES = 1 << 20


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SUITE.glob("[!_]*.py"))}


def find_task(task: str) -> Path:
    if Path(task).is_file():
        return Path(task).resolve()
    if task in built_in():
        return built_in()[task]
    problem = (
        "is a folder, not a task file" if Path(task).is_dir() else "is neither a file nor a built-in task"
    )
    raise TaskError(f"{task} {problem}. The built-in tasks are {', '.join(built_in())}.")


def read_source(path: Path) -> str:
    """Read a Python file as the interpreter would."""
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB.")
        with tokenize.open(path) as file:
            return file.read()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (SyntaxError, UnicodeError) as error:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
