"""Chooses the other sizes at which a task is checked, without allocating the declared ones."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from kernelhone.errors import TaskError
from kernelhone.records.task import Sizes
from kernelhone.tasks.cost import Meter, Operation, size_in_bytes
from kernelhone.tasks.load import Task
from kernelhone.tasks.modules import describe, leaves, weights
from kernelhone.tasks.training import step

# Budgets, as loads: see `Footprint.load`.
SMALL = 1 << 15
MEDIUM = 1 << 18
LARGE = 1 << 20
MOST = 1 << 26
_FLOPS_PER_ELEMENT = 512
# Constants up to this are mostly axes, kernel widths and head counts, which a kernel may rely on.
_STRUCTURAL = 16
_SMALLEST_RESIZED = 9


class Footprint(NamedTuple):
    """One call of the reference. Outputs and operations are empty if it could not be run."""

    inputs: list[str]
    shapes: list[list[int]]
    outputs: list[str]
    operations: list[Operation]
    elements: int
    bytes_touched: int

    @property
    def load(self) -> int:
        """How dear the call is to emulate: its largest tensor, or the equivalent in matrix products."""
        return max(self.elements, sum(each.flops for each in self.operations) // _FLOPS_PER_ELEMENT)


class Resizer:
    def __init__(self, task: Task, declared: Sizes) -> None:
        self.task, self.declared = task, declared
        self._seen: dict[tuple[int, ...], Footprint | TaskError] = {}
        self._needs_values = False

    def footprint(self, sizes: Sizes) -> Footprint:
        key = tuple(sizes[name] for name in self.declared)
        if key not in self._seen:
            try:
                self._seen[key] = self._probe(sizes)
            except TaskError as error:
                self._seen[key] = error
        if isinstance(found := self._seen[key], TaskError):
            raise found
        return found

    def load(self, sizes: Sizes) -> float:
        """Infinite where the reference does not work at these sizes."""
        try:
            return self.footprint(sizes).load
        except TaskError:
            return float("inf")

    def shrunk(self, budget: int, keeping: Iterable[str] = ()) -> Sizes:
        """Halve the sizes together, which keeps their ratios, until the load fits or nothing helps."""
        sizes = self.declared
        groups = [group for group in self._groups() if set(group).isdisjoint(keeping)]
        for floor in (_STRUCTURAL, 4, 2):
            active = [group for group in groups if self.declared[group[0]] >= _SMALLEST_RESIZED]
            while self.load(sizes) > budget and (active := [g for g in active if sizes[g[0]] > floor]):
                together = _halved(sizes, [name for group in active for name in group], floor)
                if floor == _STRUCTURAL and self.load(together) < self.load(sizes):
                    sizes = together
                    continue
                for group in list(active):
                    if self.load(sizes) <= budget:
                        break
                    # Equal sizes are usually tied, but not always: a batch may equal a fixed width.
                    options = (_halved(sizes, names, floor) for names in (group, *([n] for n in group)))
                    better = next((s for s in options if self.load(s) < self.load(sizes)), None)
                    if better is None:
                        active.remove(group)
                    sizes = better or sizes
        return sizes

    def odd(self, sizes: Sizes) -> Sizes:
        """Round each size down to an odd one, and equal sizes to different ones, where the task allows."""
        names = [name for name in sizes if self.declared[name] >= _SMALLEST_RESIZED and sizes[name] > 3]
        names = names or [name for name in sizes if sizes[name] > 3]
        tied = [[name for name in group if name in names] for group in self._groups()]
        for group in [[name] for name in names] + tied:
            if group and all(sizes[name] % 2 == 0 for name in group):
                options = range(sizes[group[0]] - 1, max(2, sizes[group[0]] - 8), -2)
                value = next((n for n in options if n not in sizes.values()), options[0])
                changed = sizes | dict.fromkeys(group, value)
                if self._reshapes(sizes, changed):
                    sizes = changed
        return sizes

    def wide(self) -> Iterator[Sizes]:
        """Sizes that keep long axes long, since kernels take other paths there."""
        if self.load(self.declared) <= LARGE:
            yield self.declared
            return
        batch = {shape[0] for shape in self.footprint(self.declared).shapes[:1] if len(shape) > 1}
        axes = [(name, size) for name, size in self.declared.items() if size > 256]
        if first := next((axis for axis in axes if axis[1] in batch), None):
            axes.remove(first)
        for name, size in sorted(axes, key=lambda axis: -axis[1])[:2]:
            narrow = self.shrunk(0)
            for length in (size >> shift for shift in range(0, size.bit_length() - 8, 2)):
                tied = [other for other in self.declared if self.declared[other] == size]
                options = (narrow | dict.fromkeys(names, length) for names in ([name], tied))
                if found := next((s for s in options if self.load(s) <= LARGE), None):
                    yield found
                    break

    def batch_only(self) -> Iterator[Sizes]:
        """Sizes with one constant cut, then with the constructor's kept, for kernels that specialise."""
        resizable = [name for name, size in self.declared.items() if size >= _SMALLEST_RESIZED]
        for name in resizable:
            yield self.declared | {name: 2}
        arguments = self._constructor_arguments(self.declared)
        fixed = [n for n in resizable if self._constructor_arguments(self.declared | {n: 2}) != arguments]
        yield self.shrunk(SMALL, keeping=fixed)

    def _constructor_arguments(self, sizes: Sizes) -> list[str]:
        try:
            return [describe(leaf) for _, leaf in leaves(self.task.at(sizes, "meta").init_inputs())]
        except TaskError:
            return []

    def _reshapes(self, sizes: Sizes, changed: Sizes) -> bool:
        if self.load(changed) == float("inf"):
            return False
        return self.footprint(changed).bytes_touched != self.footprint(sizes).bytes_touched

    def _groups(self) -> list[list[str]]:
        values = dict.fromkeys(self.declared.values())
        return [[name for name, size in self.declared.items() if size == value] for value in values]

    def _probe(self, sizes: Sizes) -> Footprint:
        """Run on the meta device; a reference that reads values has to run for real, once it is small."""
        if not self._needs_values:
            try:
                return self._run(sizes, "meta")
            except TaskError:
                if sizes != self.declared:
                    raise
                self._needs_values = True
        try:
            unrun = _footprint(self.task.at(sizes, "meta").inputs().split()[1], [], [], [])
        except TaskError:
            if max(sizes.values(), default=0) > 1024:
                return Footprint([], [], [], [], MOST * sum(sizes.values()), 0)
        else:
            if unrun.elements > SMALL:
                return unrun._replace(elements=MOST + unrun.elements)
        return self._run(sizes, "cpu")

    def _run(self, sizes: Sizes, device: str) -> Footprint:
        instance = self.task.at(sizes, device)
        model, call = instance.model(), instance.inputs()
        with instance.running("Model.forward"), torch.device(device), Meter() as meter:
            result = step(call, model)
        outputs = [leaf for _, leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
        if sizes != self.declared and not all(output.numel() for output in outputs):
            raise TaskError("the output is empty at these sizes")
        return _footprint(call.split()[1], list(weights(model).values()), outputs, meter.operations)


def _footprint(
    inputs: list[torch.Tensor],
    state: list[torch.Tensor],
    outputs: list[torch.Tensor],
    operations: list[Operation],
) -> Footprint:
    tensors = inputs + state + outputs
    return Footprint(
        inputs=[describe(tensor) for tensor in inputs],
        shapes=[list(tensor.shape) for tensor in inputs],
        outputs=[describe(tensor) for tensor in outputs],
        operations=operations,
        elements=max(
            [tensor.numel() for tensor in tensors] + [each.elements for each in operations], default=0
        ),
        bytes_touched=size_in_bytes(tensors),
    )


def _halved(sizes: Sizes, names: Iterable[str], floor: int) -> Sizes:
    return sizes | {name: max(sizes[name] // 2, min(floor, sizes[name])) for name in names}
