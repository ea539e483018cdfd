"""Finds out which of a task's constants may change without the candidate being told."""

import io
from collections.abc import Callable
from functools import cache, cached_property, partial
from types import FunctionType

import cloudpickle
import torch

from kernelhone.errors import TaskError
from kernelhone.records.task import Sizes
from kernelhone.tasks.arguments import Call
from kernelhone.tasks.load import Instance, Task
from kernelhone.tasks.sizes import used_by_generators
from kernelhone.tasks.weights import weights

# Smaller constants are mostly axes, kernel widths and head counts, which a kernel may rely on.
_SMALLEST_RESIZED = 9

_View = Callable[[Instance], list[object]]


class Roles:
    """A candidate sees the constructor's arguments and the inputs. Any other constant it has to copy."""

    def __init__(self, task: Task, declared: Sizes) -> None:
        self._task, self._declared = task, declared
        self._names = [name for name, size in declared.items() if size > 3]
        self._original = cache(partial(self._viewed, declared))

    @cached_property
    def constructing(self) -> list[str]:
        return [name for name in self._names if self._shows(name, _arguments)]

    @cached_property
    def shaping(self) -> list[str]:
        return [name for name in self._names if self._shows(name, _inputs, if_unknown=True)]

    @cached_property
    def free(self) -> list[str]:
        """Those that a candidate can follow. It cannot if weights change and no argument does."""
        return [
            name
            for name in self._names
            if name in self.constructing or (name in self.shaping and not self._shows(name, _weights))
        ]

    @cached_property
    def resizable(self) -> list[str]:
        return [name for name in self.free if self._declared[name] >= _SMALLEST_RESIZED]

    def settled(self, sizes: Sizes) -> Sizes:
        """Keep the bounds of random indices within what they index."""
        return sizes | {
            name: min(-(-self._declared[name] * sizes[table] // self._declared[table]) for table in tables)
            for name, tables in self._bounds.items()
        }

    @cached_property
    def _bounds(self) -> dict[str, list[str]]:
        """Constants that only set the inputs' values, each with the sizes that it is at or just under."""
        used, declared = used_by_generators(self._task.tree), self._declared
        tables = {
            name: [table for table in self.free if declared[name] <= declared[table] < 2 * declared[name]]
            for name in self._names
            if name in used and name not in self.free and name not in self.shaping
        }
        return {name: found for name, found in tables.items() if found}

    def _shows(self, name: str, view: _View, if_unknown: bool = False) -> bool:
        if (before := self._original(view)) is None:
            return if_unknown
        return before != self._viewed(self._declared | {name: self._declared[name] // 2}, view)

    def _viewed(self, sizes: Sizes, view: _View) -> list[object] | None:
        try:
            return view(self._task.at(sizes, "meta"))
        except TaskError:
            return None


def _arguments(instance: Instance) -> list[object]:
    return _numbers(instance.init_inputs())


def _inputs(instance: Instance) -> list[object]:
    return _numbers(instance.forward_inputs())


def _weights(instance: Instance) -> list[object]:
    return [tensor.shape for tensor in weights(instance.model()).values()]


def _numbers(call: Call) -> list[object]:
    """Each number and each tensor's shape, wherever they sit."""
    found: list[object] = []

    class Finder(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if isinstance(value, int | float | torch.Tensor):
                found.append(getattr(value, "shape", value))
            return 0 if isinstance(value, torch.Tensor | type | FunctionType) else None

    Finder(io.BytesIO()).dump(call)
    return found
