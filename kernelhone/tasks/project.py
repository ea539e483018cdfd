"""Where a task's own imports are looked for."""

import re
from itertools import takewhile
from pathlib import Path

_MARKERS = (".git", "pyproject.toml", "setup.py")
_RELATIVE = re.compile(r"^([ \t]*from +)(\.+)([\w.]*)(?= +import\b)", re.MULTILINE)


def roots(task: Path, folder: Path) -> list[Path]:
    """The task's folder, the working folder, then the task's repository and what holds its package."""
    repository = next(
        (each for each in task.parents if any((each / name).exists() for name in _MARKERS)), folder
    )
    sources = [each / "src" for each in (folder, repository) if (each / "src").is_dir()]
    above_package = [package.parent for package in _packages(task)[:1]]
    return list(dict.fromkeys([task.parent, folder, repository, *sources, *above_package]))


def with_absolute_imports(source: str, task: Path) -> str:
    """A task's imports are carried into candidates and exports, which sit in no package."""
    names = [package.name for package in _packages(task)]

    def absolute(match: re.Match[str]) -> str:
        depth = len(names) + 1 - len(match[2])
        return match[1] + ".".join([*names[:depth], match[3]]).rstrip(".") if depth > 0 else match[0]

    return _RELATIVE.sub(absolute, source)


def _packages(task: Path) -> list[Path]:
    """The packages around a file, outermost first."""
    return list(takewhile(lambda folder: (folder / "__init__.py").is_file(), task.parents))[::-1]
