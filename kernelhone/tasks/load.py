"""Runs a task file at any sizes, and builds its model and inputs on any device."""

import ast
import hashlib
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from kernelhone.errors import KernelhoneError, TaskError
from kernelhone.records.task import Precision, Sizes
from kernelhone.tasks import sizes as constants
from kernelhone.tasks.files import read_source

_REQUIRED = ("Model", "get_inputs")
_DTYPES = {Precision.FP16: torch.float16, Precision.BF16: torch.bfloat16}
_DROPOUTS = (nn.modules.dropout._DropoutNd, nn.RReLU)


class Call(NamedTuple):
    """The arguments of a constructor or of `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


class Task:
    """A task file. Making one parses it and runs its imports; `at` runs the rest."""

    def __init__(
        self, path: Path, precision: Precision = Precision.DEFAULT, source: str | None = None
    ) -> None:
        self.path = path
        self.precision = precision
        self.source = read_source(path) if source is None else source
        self.roots = list(dict.fromkeys([path.parent, Path.cwd()]))
        self._instances: dict[str, Instance] = {}
        sys.path.extend(str(root) for root in self.roots if str(root) not in sys.path)
        with self.blamed("loading it"):
            self.tree = ast.parse(self.source, str(path))
            self.sizes = constants.declared(self.tree)
            # Imported modules are cached, so they must not first run on the meta device.
            imports: list[ast.stmt] = [
                n for n in self.tree.body if isinstance(n, ast.Import | ast.ImportFrom)
            ]
            first_use = next((n.lineno for n in self.tree.body if _edits_path(n)), sys.maxsize)
            early: list[ast.stmt] = [node for node in imports if node.lineno < first_use]
            exec(compile(ast.Module(early, []), str(path), "exec"), {"__name__": "kernelhone_task"})

    def at(self, sizes: Mapping[str, int], device: str = "cpu") -> "Instance":
        """The task with some sizes replaced. On the `meta` device nothing is allocated."""
        merged = self.sizes | dict(sizes)
        key = hashlib.sha256(repr((str(self.path), self.source, merged, device)).encode()).hexdigest()[:16]
        if key not in self._instances:
            self._instances[key] = Instance(self, merged, device, f"kernelhone_task_{key}")
        return self._instances[key]

    def imported(self) -> dict[str, Path]:
        """The loaded modules that are the user's own: below a root, and not installed packages."""
        installed = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
        installed.append(Path(__file__).parent.parent)
        prefixes = tuple(f"{folder}/" for folder in installed)
        found = {}
        for module in list(sys.modules.values()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if not isinstance(file, str) or file.startswith(prefixes) or not file.endswith(".py"):
                continue
            path = Path(file)
            root = next((root for root in self.roots if path.is_relative_to(root)), None)
            if path != self.path and path.is_file() and "site-packages" not in path.parts:
                found[str(path.relative_to(root)) if root else "/".join(path.parts[-2:])] = path
        return dict(sorted(found.items()))

    @contextmanager
    def blamed(self, doing: str) -> Iterator[None]:
        """Report a failure of the user's code as a `TaskError` that points at its line."""
        try:
            yield
        except KernelhoneError:
            raise
        except SyntaxError as error:
            raise TaskError(f"{error.filename}, line {error.lineno}: syntax error: {error.msg}") from error
        except (Exception, SystemExit) as error:
            frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self.path)]
            where = f", line {frames[-1].lineno}" if frames else ""
            raise TaskError(f"{self.path}{where}: {doing} raised {type(error).__name__}: {error}") from error


class Instance:
    """A task at one set of sizes on one device."""

    def __init__(self, task: Task, sizes: Sizes, device: str, name: str) -> None:
        self.task, self.sizes, self.device = task, sizes, device
        self.module = sys.modules[name] = types.ModuleType(name)
        self.module.__file__ = str(task.path)
        with self._making(0), task.blamed("loading it"):
            exec(compile(constants.rewritten(task.tree, sizes), str(task.path), "exec"), vars(self.module))
        for required in _REQUIRED:
            if not callable(getattr(self.module, required, None)):
                raise TaskError(
                    f"{task.path} does not define {required}. A task needs Model, get_inputs() and, "
                    "if Model's constructor takes arguments, get_init_inputs()."
                )

    def model(self, seed: int = 0) -> nn.Module:
        with self.task.blamed("building Model"):
            return self.build(self.module.Model, seed)

    def build(self, model_class: Callable[..., nn.Module], seed: int = 0) -> nn.Module:
        """Construct `Model`, or a class with its constructor, with dropout off and no gradients."""
        with self._making(seed):
            with self.task.blamed("get_init_inputs()"):
                arguments = self._arguments("get_init_inputs")
            model = arguments(model_class)
        if not isinstance(model, nn.Module):
            raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
        for part in model.modules():
            if isinstance(part, _DROPOUTS):
                part.eval()
            elif isinstance(part, nn.MultiheadAttention | nn.RNNBase):
                part.dropout = 0.0
        return model.to(self.device, _DTYPES.get(self.task.precision)).requires_grad_(False)

    def inputs(self, seed: int = 0) -> Call:
        with self._making(seed), self.task.blamed("get_inputs()"):
            return pytree.tree_map_only(torch.Tensor, self._placed, self._arguments("get_inputs"))

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = _DTYPES.get(self.task.precision) if tensor.is_floating_point() else None
        return tensor.detach().to(self.device, dtype)

    def _arguments(self, generator: str) -> Call:
        values = getattr(self.module, generator, list)()
        if isinstance(values, Mapping):
            return Call((), dict(values))
        if isinstance(values, torch.Tensor):
            return Call((values,), {})
        if not isinstance(values, list | tuple | None):
            raise TypeError(f"it must return a list or a dict, not {type(values).__name__}")
        return Call(tuple(values or ()), {})

    @contextmanager
    def _making(self, seed: int) -> Iterator[None]:
        torch.manual_seed(seed)
        with torch.device(self.device):
            yield


def _edits_path(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and "sys.path" in ast.unparse(statement)
